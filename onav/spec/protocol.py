"""A protocol fixes what episode files leave open: the body, the cameras and the rules."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec

from onav.spec.action_space import ActionSpace, DiscreteActions
from onav.spec.episode_rules import EpisodeChoice, ForcedStop
from onav.spec.streams import Modality
from onav.spec.velocity_control import VelocityControl
from onav.support import limits
from onav.support.components import Component
from onav.support.errors import OnavError, did_you_mean
from onav.support.settings import (
    NonNegative,
    PositiveFloat,
    PositiveInt,
    Settings,
    convert,
    find_config,
    read_config,
    shipped_folder,
)

Degrees = Annotated[float, msgspec.Meta(gt=0, lt=180)]

SMALL_CAMERA_PROTOCOL = "hm3d-small"
_RULES = (
    *("task", "max_steps", "success_distance", "sliding", "navmesh", "furniture"),
    *("velocity_control", "looks", "forced_stop", "fast_dtw", "episodes"),
)


class Body(Settings, frozen=True):
    """The agent's cylinder and its navmesh's resolution, in metres."""

    height: PositiveFloat
    radius: PositiveFloat
    max_climb: NonNegative
    navmesh_cell_height: PositiveFloat

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.BODY_RADIUS.check(self.radius, "radius")
        for name in ("height", "max_climb", "navmesh_cell_height"):
            limits.BODY_LENGTH.check(getattr(self, name), name)
        cell = self.navmesh_cell_height
        limits.PARTS_OF_A_METRE.check(1 / cell, f"a navmesh_cell_height of {cell}")


class Camera(Settings, frozen=True, omit_defaults=True):
    """A pinhole camera on the body. Lengths are in metres."""

    width: PositiveInt
    height: PositiveInt
    hfov_degrees: Degrees
    elevation: PositiveFloat
    min_depth: NonNegative
    max_depth: PositiveFloat
    pitch_degrees: Annotated[float, msgspec.Meta(ge=-90, le=90)] = 0.0
    """Up is positive. Looking up and down adds to it."""
    yaw_degrees: Annotated[float, msgspec.Meta(ge=-180, le=180)] = 0.0
    """Left is positive."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_depth >= self.max_depth:
            raise ValueError("min_depth must be less than max_depth")
        limits.check_frame(self.width, self.height, "a frame")

    @property
    def focal_length(self) -> float:
        """Return the focal length in pixels."""
        return self.width / 2 / math.tan(math.radians(self.hfov_degrees) / 2)


class FrameSource(NamedTuple):
    """The camera that renders a frame, and what the frame shows."""

    camera_name: str
    """The main camera's name is empty."""
    camera: Camera
    modality: Modality


class Protocol(Settings, frozen=True, omit_defaults=True):
    """The body, the cameras and the rules that episodes are played under."""

    body: Body
    camera: Camera
    forward_step: PositiveFloat
    turn_degrees: Degrees
    tilt_degrees: Degrees
    sliding: bool
    max_steps: PositiveInt
    success_distance: PositiveFloat
    navmesh: Literal["recomputed", "shipped", "auto"] = "recomputed"
    """`auto` is habitat-lab's rule, which takes the shipped one if it was made for this body."""
    furniture: Literal["static", "all"] = "static"
    """A scene instance's static objects are obstacles, as in habitat-lab, or else all are."""
    cameras: dict[str, Camera] = {}
    """The body has these cameras beside the main one."""
    task: Component | None = None
    """The default task is ObjectNav."""
    depth_camera: Camera | None = None
    """This renders the main camera's depth, if that has a size or field of view of its own."""
    velocity_control: VelocityControl | None = None
    """With it, an action is a velocity, and no longer one of the six."""
    looks: Literal["counted", "free"] | None = None
    """With it, an agent may look up and down in any task. `free` looks do not count as steps."""
    forced_stop: ForcedStop | None = None
    """With it, an evaluation stops an agent that takes too long, and scores it where it is."""
    fast_dtw: bool = False
    """nDTW aligns paths exactly, or else with FastDTW, which is VLN-CE's default."""
    episodes: EpisodeChoice | None = None
    """These are the roles and the languages of RxR that are played."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.cameras:
            if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
                raise ValueError(f"name a camera with small letters, digits and _, unlike {name!r}")
        if self.velocity_control and (self.forced_stop or self.looks == "free"):
            raise ValueError("forced_stop and free looks are rules for discrete actions")
        if self.forced_stop and (self.forced_stop.after_steps or 0) >= self.max_steps:
            raise ValueError("forced_stop.after_steps must be less than max_steps")

    @property
    def action_space(self) -> ActionSpace:
        """Return what an action is under this protocol."""
        return self.velocity_control or DiscreteActions(self.tilt_degrees)

    def required_velocity_control(self) -> VelocityControl:
        if self.velocity_control is None:
            raise OnavError(
                "The agent gives velocities, and the protocol has discrete actions. Name one with "
                "velocity_control, such as --protocol hm3d-2023 or hm3d-small-velocity. For "
                "another task than ObjectNav, add that section to a file that has its base."
            )
        return self.velocity_control

    def require_discrete_actions(self) -> None:
        if self.velocity_control:
            raise OnavError(
                "Demonstrations are recorded and replayed with discrete actions, and this protocol "
                "has velocity_control. Use one without, such as hm3d-2023-discrete. Its policies "
                "can be evaluated under this one."
            )

    @property
    def frame_sources(self) -> dict[str, FrameSource]:
        """Return the source of every frame that can be rendered, by the frame's name."""
        sources = {}
        for name, camera in {"": self.camera, **self.cameras}.items():
            for modality in get_args(Modality):
                sources[f"{name}_{modality}".lstrip("_")] = FrameSource(name, camera, modality)
        if self.depth_camera:
            sources[self.aligned_depth] = sources["depth"]
            sources["depth"] = FrameSource("depth", self.depth_camera, "depth")
        return sources

    @property
    def aligned_depth(self) -> str:
        """Return the name of the depth frame whose pixels are those of `rgb` and `semantic`."""
        return "aligned_depth" if self.depth_camera else "depth"

    def source_of(self, frame: str) -> FrameSource:
        sources = self.frame_sources
        if frame not in sources:
            raise OnavError(
                f"No camera of the protocol gives {frame}. Add one under its `cameras`. "
                f"{did_you_mean(frame, sources)}"
            )
        return sources[frame]

    def for_any_episodes(self) -> "Protocol":
        """Return this protocol without its choice of episodes, which changes no rule."""
        return msgspec.structs.replace(self, episodes=None)

    def without_task(self) -> dict[str, Any]:
        """Return the body, the cameras and the motions, which a policy depends on in any task."""
        settings = msgspec.structs.asdict(self)
        settings["camera"] = msgspec.structs.asdict(self.camera)
        return {name: value for name, value in settings.items() if name not in _RULES}


def load_protocol(name: str | Path) -> Protocol:
    """Read a protocol. A further camera takes the settings that it lacks from the main one."""
    content = read_config("protocol", name)
    _inherit_from_main_camera(content)
    protocol = convert(content, Protocol, name)
    _check_limits(protocol, name)
    taken = protocol.cameras.keys() & {"depth", "aligned"}
    if protocol.depth_camera and taken:
        raise OnavError(f"{name}: beside a depth_camera, no camera can be named {min(taken)}.")
    return protocol


def shipped_protocols() -> list[str]:
    return sorted(path.stem for path in (shipped_folder("configs") / "protocols").glob("*.yaml"))


def shipped_name_of(protocol: Protocol) -> str | None:
    """Return the first name under which onav ships this very protocol."""
    return next((name for name in shipped_protocols() if load_protocol(name) == protocol), None)


def _inherit_from_main_camera(content: dict[str, Any]) -> None:
    """Fill in the further cameras. What is of the wrong type is left for `convert` to explain."""
    main = content.get("camera")
    if not isinstance(main, dict):
        return
    if isinstance(content.get("cameras"), dict):
        for name, own in content["cameras"].items():
            if isinstance(own, dict):
                content["cameras"][name] = main | own
    if isinstance(content.get("depth_camera"), dict):
        content["depth_camera"] = main | content["depth_camera"]


def _check_limits(protocol: Protocol, source: object) -> None:
    """Hold a protocol's file to the limits. A stored protocol that is past one must still open."""
    limits.EPISODE_STEPS.check(protocol.max_steps, f"{source}: max_steps")
    step = protocol.forward_step
    limits.BODY_LENGTH.check(step, f"{source}: forward_step")
    limits.PARTS_OF_A_METRE.check(1 / step, f"{source}: a forward_step of {step}")
    angles = [("turn_degrees", protocol.turn_degrees), ("tilt_degrees", protocol.tilt_degrees)]
    for _, camera, _ in protocol.frame_sources.values():
        limits.BODY_LENGTH.check(camera.elevation, f"{source}: a camera's elevation")
        limits.DEPTH_RANGE.check(camera.max_depth, f"{source}: a camera's max_depth")
        limits.FIELD_OF_VIEW.check(camera.hfov_degrees, f"{source}: a camera's hfov_degrees")
        angles.append(("hfov_degrees", camera.hfov_degrees))
    for name, degrees in angles:
        limits.PARTS_OF_A_CIRCLE.check(360 / degrees, f"{source}: {name} of {degrees}")


def protocol_file(name: str | Path | None) -> Path | None:
    return None if name is None else find_config("protocol", name)
