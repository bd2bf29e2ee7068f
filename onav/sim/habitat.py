"""The Habitat back end: habitat-sim in a process of its own, under any interpreter."""

import codecs
import os
import re
import shutil
import sys
from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np

from onav.sim.habitat_process import HabitatFailure, HabitatProcess
from onav.sim.scene_configs import stage_config_of
from onav.sim.scene_files import IF_ON_ITS_SIDE, BadScene, SceneFiles
from onav.sim.simulator import (
    PLAN_CELL,
    FloorPlan,
    Furniture,
    Simulator,
    SimulatorCard,
    SimulatorCrash,
)
from onav.sim.stage import has_objects, may_be_lit
from onav.spec.actions import Action
from onav.spec.episode import GoalView, InsertedObject
from onav.spec.pose import Pose, Vector
from onav.spec.protocol import Protocol
from onav.spec.sensors import Frames
from onav.support.digests import file_digest
from onav.support.errors import OnavError
from onav.support.progress import waiting_for

_TESTED_VERSIONS = ("0.3.3", "0.3.4")
_SCENES_PER_PROCESS = 25  # Habitat's memory grows with every scene that it loads.
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_INSTALL = (
    "Install it in an environment of its own (conda create -n habitat python=3.9 "
    "habitat-sim=0.3.3 headless -c conda-forge -c aihabitat) and name that environment's python "
    "in ONAV_HABITAT_PYTHON or --habitat_python. For generated houses, --sim builtin needs neither."
)
_GL_CURE = (
    "Habitat could not render. On a GPU node the driver needs its EGL files; if conda's Mesa hides "
    "them, set __EGL_VENDOR_LIBRARY_FILENAMES=/usr/share/glvnd/egl_vendor.d/10_nvidia.json. "
    "On the CPU, install Mesa (libegl1 and libgl1-mesa-dri) and habitat-sim 0.3.2 or later."
)
_NO_BULLET = (
    "has articulated furniture, which needs a habitat-sim with Bullet: add `withbullet` to its "
    "conda command. Or leave those pieces out, with `furniture: static`."
)
_REFUSALS = {
    "no floor": f"has no floor that this body can stand on. {IF_ON_ITS_SIDE}",
    "too large": "is too wide for a navmesh. Habitat reads its coordinates as metres.",
    "no shipped navmesh": "comes with no navmesh, and the protocol has `navmesh: shipped`. Put its "
    ".navmesh file beside it, or use `navmesh: recomputed`.",
    "bad object": "is an inserted object that Habitat cannot load. Check that it is whole, and "
    "that an object config has its mesh.",
}


def find_interpreter(named: str | None) -> str:
    """Return the python of the environment that was named, by itself or by its folder."""
    given = os.path.expanduser(named or os.environ.get("ONAV_HABITAT_PYTHON") or sys.executable)
    if os.path.isdir(given):
        found = shutil.which(os.path.join(given, "bin", "python"))
    else:
        found = shutil.which(given)
    if found is None:
        raise OnavError(f"There is no interpreter at {given} to run habitat-sim. {_INSTALL}")
    return found


def without_alpha(frame: np.ndarray) -> np.ndarray:
    """Drop the fourth channel. NumPy would copy a slice of three a pixel at a time."""
    return np.stack([frame[..., channel] for channel in range(3)], axis=2)


class HabitatSimulator(Simulator):
    """The simulator that passes each call on to habitat_worker/, which it starts and restarts."""

    runs_elsewhere = True

    def __init__(
        self,
        protocol: Protocol,
        sensors: Collection[str],
        interpreter: str | None,
        gpu: int,
        timeout: float,
    ) -> None:
        """Start Habitat on the CUDA device `gpu`, or with -1 on Mesa."""
        super().__init__(protocol)
        self._timeout = timeout
        self._is_on_mesa = gpu < 0
        self._interpreter = find_interpreter(interpreter)
        names = set(sensors) or {"depth"}
        modalities = {self.frame_sources[name].modality for name in names}
        self._shows_colour = "rgb" in modalities or protocol.task is not None
        # Textures load only if the agent has a colour sensor. HM3D v0.2 keeps its ids in them, and
        # a task's goal image needs them too.
        if ("semantic" in modalities and "rgb" not in modalities) or protocol.task:
            names.add("rgb")
        cameras = {}
        for name in sorted(names):
            source = self.frame_sources[name]
            cameras[name] = {"modality": source.modality, **msgspec.structs.asdict(source.camera)}
        rules = msgspec.to_builtins(msgspec.structs.asdict(protocol))
        self._settings = {"protocol": rules, "sensors": cameras, "gpu": gpu}
        self._start()

    def _start(self) -> None:
        self._process = HabitatProcess(self._interpreter, self._timeout, self._is_on_mesa)
        self._scenes_loaded = 0
        try:
            with waiting_for(f"Habitat to start under {self._interpreter} and prepare its shaders"):
                self._found = self._process.ask(**self._settings)
        except SimulatorCrash as crash:
            self.close()
            raise SimulatorCrash(f"Habitat did not start: {crash}\n  {_GL_CURE}") from None
        if "cannot_import" in self._found:
            self.close()
            raise OnavError(
                f"habitat-sim does not import under {self._interpreter} "
                f"({self._found['cannot_import']}). {_INSTALL}"
            )

    def _call(self, call: str, **arguments: Any) -> dict[str, Any]:
        reply = self._process.ask(call=call, **arguments)
        if "refusal" not in reply:
            return reply
        reason = reply["refusal"]
        file = reply["file"] or self._scene.file
        if reason == "no Bullet":
            raise OnavError(f"{file} {_NO_BULLET}")
        raise BadScene(f"{file} {_REFUSALS[reason]}")

    def card(self) -> SimulatorCard:
        version = self._found["version"]
        tested = re.split(r"[^\d.]", version)[0].rstrip(".") in _TESTED_VERSIONS
        return SimulatorCard("habitat", version, tested, self._found["no_sliding_workaround"])

    def load(self, scene: SceneFiles) -> None:
        config = stage_config_of(scene.file)
        if config and config.read_bytes().startswith(_BYTE_ORDER_MARKS):
            raise BadScene(
                f"Habitat cannot read {config}. Save it as UTF-8 with no byte-order mark."
            )
        if self._scenes_loaded == _SCENES_PER_PROCESS:
            self._restart()
        self._scene = scene
        self._inserted: tuple[InsertedObject, ...] = ()
        reply = self._try_to_load(scene)
        if isinstance(reply, HabitatFailure):
            reply = self._load_afresh(scene)
        self.furniture = [Furniture(**piece) for piece in reply["furniture"]]
        self.has_semantics = reply["stage_is_annotated"] or bool(self.furniture)

    def _restart(self) -> None:
        self.close()
        self._start()

    def _try_to_load(self, scene: SceneFiles) -> dict[str, Any] | HabitatFailure:
        """Load a scene. Return a failure that its files can have caused, and raise any other."""
        self._scenes_loaded += 1
        if self._shows_colour and may_be_lit(scene):
            with waiting_for(f"Habitat to build the lighting tables that {scene.file} needs"):
                self._call("build_lighting")
        try:
            with waiting_for(f"Habitat to load {scene.file} and its navmesh"):
                return self._call(
                    "load",
                    scene=str(scene.file),
                    dataset_config=str(scene.dataset_config) if scene.dataset_config else None,
                    size=sum(part.stat().st_size for part in scene.parts),
                    has_objects=has_objects(scene),
                )
        except HabitatFailure as failure:
            if failure.is_the_machines:
                raise
            return failure

    def _load_afresh(self, scene: SceneFiles) -> dict[str, Any]:
        """Blame a scene only if it fails again, in a new process that has loaded another scene."""
        for part in scene.parts:
            file_digest(part, reread=True)  # A failing disk raises its own error here.
        self._restart()
        reply = self._try_to_load(scene)
        if not isinstance(reply, HabitatFailure):
            return reply
        self._scenes_loaded = _SCENES_PER_PROCESS  # The next scene gets a new process.
        raise BadScene(
            f"Habitat cannot read {scene.file}, or a file that goes with it ({reply.cause}). "
            "Export or copy it again."
        )

    def insert(self, objects: tuple[InsertedObject, ...]) -> None:
        if objects != self._inserted:
            files = dict(self._scene.objects)
            placed = [item._asdict() | {"template": str(files[item.template])} for item in objects]
            self._call("insert", objects=placed)
            self._inserted = objects

    def _render(self, pose: Pose, sensors: Collection[str]) -> Frames:
        reply = self._call("render", **pose._asdict(), sensors=sorted(sensors))
        frames = {name: reply[name] for name in sensors}
        for name, frame in frames.items():
            modality = self.frame_sources[name].modality
            if modality == "rgb":
                frames[name] = without_alpha(frame)
            elif modality == "semantic":
                frames[name] = frame.astype(np.int32)
        return frames

    def _render_freely(self, view: GoalView) -> np.ndarray:
        return without_alpha(self._call("photograph", **view._asdict())["rgb"])

    def navmesh_triangles(self) -> np.ndarray:
        return np.asarray(self._call("navmesh_triangles")["triangles"])

    def labels(self) -> dict[int, str]:
        return dict(self._call("labels")["labels"])

    def set_goal(self, slot: int, view_points: np.ndarray) -> None:
        self._call("set_goal", slot=slot, view_points=view_points)

    def distance(self, slot: int, position: Vector) -> float:
        return float(self._call("distance", slot=slot, position=position)["distance"])

    def shortest_path(self, slot: int, position: Vector) -> list[Vector]:
        corners = self._call("shortest_path", slot=slot, position=position)["corners"]
        return [(x, y, z) for x, y, z in corners]

    def navmesh_offsets(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(self._call("navmesh_offsets", points=points)["offsets"])

    def floor_plan(self, height: float) -> FloorPlan:
        reply = self._call("floor_plan", cell=PLAN_CELL, height=height)
        return FloorPlan(reply["navigable"], tuple(reply["origin"]))

    def move_body(self, pose: Pose, action: Action) -> tuple[Pose, bool]:
        return self._moved(pose, "move", action=action.name.lower())

    def drive(self, pose: Pose, linear: float, angular: float, seconds: float) -> tuple[Pose, bool]:
        return self._moved(pose, "drive", linear=linear, angular=angular, seconds=seconds)

    def _moved(self, pose: Pose, call: str, **motion: Any) -> tuple[Pose, bool]:
        reply = self._call(call, position=pose.position, rotation=pose.rotation, **motion)
        moved = Pose(tuple(reply["position"]), tuple(reply["rotation"]), pose.tilt)
        return moved, reply["collided"]

    def close(self) -> None:
        self._process.close()
