"""A protocol that is fitted to what a robot recorded: its frames' sizes, and any instructions."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from onav.spec.protocol import Camera, Protocol, load_protocol

_ROUNDING = 0.02


class Size(NamedTuple):
    width: int
    height: int

    @classmethod
    def of(cls, camera: Camera) -> "Size":
        return cls(camera.width, camera.height)

    def __str__(self) -> str:
        return f"{self.width} by {self.height}"


def has_proportions(size: Size, camera: Camera) -> bool:
    return abs(size.width * camera.height / (size.height * camera.width) - 1) <= _ROUNDING


def with_sizes(protocol: Protocol, sizes: Mapping[str, Size]) -> Protocol:
    """Return the protocol with cameras that give frames of these names and sizes."""

    def camera_for(*names: str) -> Camera | None:
        for name in names:
            if name in sizes:
                return replace(protocol.camera, **sizes[name]._asdict())
        return None

    main = camera_for("rgb", "depth") or protocol.camera
    depth = camera_for("depth")
    further = dict(protocol.cameras)
    for name in sorted({frame.rpartition("_")[0] for frame in sizes} - {""}):
        further[name] = camera_for(f"{name}_rgb", f"{name}_depth") or main
    return replace(
        protocol, camera=main, depth_camera=None if depth == main else depth, cameras=further
    )


def with_instructions(protocol: Protocol) -> Protocol:
    """Return it with the task of following instructions, and with that task's idea of success."""
    of_houses = load_protocol("houses-vln")
    return replace(protocol, task=of_houses.task, success_distance=of_houses.success_distance)
