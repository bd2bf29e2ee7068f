"""The Habitat back end: habitat-sim in a process of its own, under any interpreter."""

import math
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from onav.sim.habitat_worker import wire
from onav.sim.scene_configs import INSTANCE
from onav.sim.scene_files import IF_Y_UP, SceneFiles
from onav.sim.simulator import (
    PLAN_CELL,
    FloorPlan,
    Furniture,
    Simulator,
    SimulatorCard,
    SimulatorCrash,
)
from onav.spec.actions import Action
from onav.spec.episode import GoalView, InsertedObject
from onav.spec.pose import Pose, Vector
from onav.spec.protocol import Protocol
from onav.spec.sensors import Frames
from onav.support.errors import OnavError
from onav.support.progress import waiting_for

_TESTED_VERSIONS = ("0.3.3", "0.3.4")
_SCENES_PER_PROCESS = 25  # Habitat's memory grows with every scene that it loads.
_INSTALL = (
    "Install it in an environment of its own (conda create -n habitat python=3.9 "
    "habitat-sim=0.3.3 headless -c conda-forge -c aihabitat) and name that environment's python "
    "in ONAV_HABITAT_PYTHON or --habitat_python. For generated houses, --sim builtin needs neither."
)
_GL_CURE = (
    "Habitat could not render. On a GPU node the driver needs its EGL files; if conda's Mesa hides "
    "them, set __EGL_VENDOR_LIBRARY_FILENAMES=/usr/share/glvnd/egl_vendor.d/10_nvidia.json. "
    "Without a GPU, install Mesa (libegl1 and libgl1-mesa-dri) and habitat-sim 0.3.2 or later."
)
_REFUSALS = {
    "no floor": f"has no floor that this body can stand on. {IF_Y_UP}",
    "no shipped navmesh": "comes with no navmesh, and the protocol has `navmesh: shipped`. Put its "
    ".navmesh file beside it, or use `navmesh: recomputed`.",
    "no Bullet": "has articulated furniture, which needs a habitat-sim with Bullet: add "
    "`withbullet` to its conda command. Or leave those pieces out, with `furniture: static`.",
    "bad object": "is an inserted object that Habitat cannot load. Check that it is whole, and "
    "that an object config has its mesh.",
}


def find_interpreter(named: str | None) -> str:
    """The python of the environment that was named, by itself or by its folder."""
    given = os.path.expanduser(named or os.environ.get("ONAV_HABITAT_PYTHON") or sys.executable)
    found = shutil.which(os.path.join(given, "bin", "python") if os.path.isdir(given) else given)
    if found is None:
        raise OnavError(f"There is no interpreter at {given} to run habitat-sim. {_INSTALL}")
    return found


def without_alpha(frame: np.ndarray) -> np.ndarray:
    """[H, W, 4] to [H, W, 3], by planes: NumPy copies a slice of 3 channels a pixel at a time."""
    return np.stack([frame[..., channel] for channel in range(3)], axis=2)


class _Process:
    def __init__(self, interpreter: str, timeout: float) -> None:
        ours, theirs = socket.socketpair()
        ours.settimeout(timeout if math.isfinite(timeout) else None)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [interpreter, Path(wire.__file__).with_name("main.py"), str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs.fileno()],
            env={"MAGNUM_LOG": "quiet", "HABITAT_SIM_LOG": "quiet", **os.environ},
        )
        self.socket, self._stream = ours, ours.makefile("rwb")
        theirs.close()

    def ask(self, **request: Any) -> dict[str, Any]:
        try:
            wire.send(self._stream, request)
            return wire.receive(self._stream)
        except TimeoutError:
            raise SimulatorCrash(
                f"Habitat (process {self._process.pid}) gave no answer for "
                f"{self.socket.gettimeout():g} s (--timeout, and a minute more)."
            ) from None
        except (EOFError, ConnectionError):
            status = self._process.wait()
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 1500))
            said = self._log.read().decode(errors="replace").strip().splitlines()[-4:]
            raise SimulatorCrash(
                f"Habitat ended with status {status}." + "".join(f"\n  {line}" for line in said)
            ) from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()
        with suppress(ConnectionError):
            self._stream.close()
        self.socket.close()


class HabitatSimulator(Simulator):
    runs_elsewhere = True

    def __init__(
        self,
        protocol: Protocol,
        sensors: Collection[str],
        interpreter: str | None,
        gpu: int,
        timeout: float,
    ) -> None:
        """`gpu` is a CUDA device, or -1 to render through Mesa."""
        self._timeout = timeout
        super().__init__(protocol)
        self._interpreter = find_interpreter(interpreter)
        names = set(sensors) or {"depth"}
        # HM3D v0.2 keeps its ids in textures, which load only if the agent has a colour sensor.
        modalities = {self.frame_sources[name].modality for name in names}
        # So do the colours that a task's goal image needs.
        if ("semantic" in modalities and "rgb" not in modalities) or protocol.task:
            names.add("rgb")
        self._settings = {
            "protocol": msgspec.to_builtins(msgspec.structs.asdict(protocol)),
            "sensors": {
                name: {"modality": modality, **msgspec.structs.asdict(camera)}
                for name in sorted(names)
                for _, camera, modality in [self.frame_sources[name]]
            },
            "gpu": gpu,
        }
        self._start()

    def _start(self) -> None:
        self._process = _Process(self._interpreter, self._timeout)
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
        if "error" in reply:
            raise SimulatorCrash(f"Habitat failed in {call}: {reply['error'].splitlines()[-1]}")
        if "refusal" in reply:
            reason, *named = reply["refusal"]
            raise OnavError(f"{named[0] if named else self._scene.file} {_REFUSALS[reason]}")
        return reply

    def card(self) -> SimulatorCard:
        version = self._found["version"]
        tested = re.split(r"[^\d.]", version)[0].rstrip(".") in _TESTED_VERSIONS
        return SimulatorCard("habitat", version, tested, self._found["no_sliding_workaround"])

    def load(self, scene: SceneFiles) -> None:
        if self._scenes_loaded == _SCENES_PER_PROCESS:
            self.close()
            self._start()
        self._scenes_loaded += 1
        config = str(scene.dataset_config) if scene.dataset_config else None
        self._scene, self._inserted = scene, tuple[InsertedObject, ...]()
        size = sum(part.stat().st_size for part in scene.parts)
        has_objects = scene.file.name.endswith(INSTANCE) or bool(scene.objects)
        with waiting_for(f"Habitat to load {scene.file} and its navmesh"):
            reply = self._call(
                "load",
                scene=str(scene.file),
                dataset_config=config,
                size=size,
                has_objects=has_objects,
            )
        self.furniture = [Furniture(**piece) for piece in reply["furniture"]]
        self.has_semantics = reply["stage_is_annotated"] or bool(self.furniture)

    def insert(self, objects: tuple[InsertedObject, ...]) -> None:
        if objects != self._inserted:
            files = dict(self._scene.objects)
            placed = [item._asdict() | {"template": str(files[item.template])} for item in objects]
            self._call("insert", objects=placed)
            self._inserted = objects

    def _render(self, pose: Pose, sensors: Collection[str]) -> Frames:
        reply = self._call("render", **pose._asdict(), sensors=sorted(sensors))
        frames = {sensor: reply[sensor] for sensor in sensors}
        for name, frame in frames.items():
            if (modality := self.frame_sources[name].modality) == "rgb":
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

    def _move_body(self, pose: Pose, action: Action) -> tuple[Pose, bool]:
        reply = self._call(
            "move", position=pose.position, rotation=pose.rotation, action=action.name.lower()
        )
        moved = Pose(tuple(reply["position"]), tuple(reply["rotation"]), pose.tilt)
        return moved, reply["collided"]

    def close(self) -> None:
        self._process.close()
