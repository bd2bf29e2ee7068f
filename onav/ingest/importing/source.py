"""What every imported format gives: a list of episodes, and the recordings in each."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np

from onav.ingest import velocities
from onav.spec.actions import Action
from onav.spec.protocol import SMALL_CAMERA_PROTOCOL, Protocol, load_protocol
from onav.support.storage import Place

Picture = bytes | np.ndarray
"""This is a colour image's file, its pixels as uint8 [H, W, 3], or depth [H, W] in metres."""
Pictures = Callable[[np.ndarray], Iterator[Picture]]
"""It reads one camera's pictures with these rising numbers, one at a time."""


class Unusable(Exception):
    """A part of the source cannot be imported. The account counts such parts by their `reason`."""

    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(problem)
        self.reason = reason


class Listed(msgspec.Struct, frozen=True, gc=False):
    """An episode as the source's index has it. A worker gets it in place of that index."""

    scene: str
    name: str
    cost: int
    """It is about the number of frames. Parts are balanced by it."""
    details: Any = None
    """Only its format reads these. They hold no absolute path."""
    problem: str | None = None
    """The index alone shows that it is unusable, for this cause."""

    @classmethod
    def of_fault(cls, scene: str, name: str, fault: Exception) -> "Listed":
        return cls(scene, name, 1, problem=str(fault).rstrip("."))

    def require_usable(self) -> None:
        if self.problem:
            raise Unusable("unreadable", self.problem)


@dataclass(frozen=True, kw_only=True)
class Recording:
    """T steps, with frames that are not yet read. Row t of each array is from before action t."""

    frame_numbers: np.ndarray
    cameras: Mapping[str, Pictures]
    """Their names are those of streams, such as `rgb` and `depth`."""
    goals: tuple[str, ...] = ()
    """Each of these instructions or categories makes a demonstration of the same frames."""
    poses: np.ndarray | None = None
    """Each row has x, y, yaw and z, with the axes of ROS."""
    actions: np.ndarray | None = None
    velocities: np.ndarray | None = None
    """These are rows as `onav.ingest.velocities` describes them."""
    gaps: tuple[int, ...] = ()
    """Time is missing before each of these steps."""
    dropped: Counter[str] = field(default_factory=Counter)
    """The reader left out so many further frames, for each reason."""

    def __len__(self) -> int:
        return len(self.frame_numbers)

    @property
    def planar_poses(self) -> np.ndarray:
        assert self.poses is not None
        return self.poses[:, :3]

    @property
    def seconds(self) -> np.ndarray | None:
        return None if self.velocities is None else self.velocities[:, 2]

    def only(self, steps: np.ndarray | slice) -> "Recording":
        """Return those steps as they are."""
        arrays = {
            "frame_numbers": self.frame_numbers,
            "poses": self.poses,
            "actions": self.actions,
            "velocities": self.velocities,
        }
        taken: dict[str, Any] = {n: each[steps] for n, each in arrays.items() if each is not None}
        return replace(self, **taken, gaps=(), dropped=Counter())

    def with_goal(self, goal: str, start: int, end: int) -> "Recording":
        """Return the steps from `start` to before `end`, as a demonstration of any such goal."""
        gaps = tuple(step - start for step in self.gaps if start < step < end)
        return replace(self.only(slice(start, end)), goals=(goal,) if goal else (), gaps=gaps)

    def thinned(self, kept: np.ndarray) -> "Recording":
        """Return the steps in `kept`, each of which then lasts until the next of them."""
        if self.velocities is None:
            return self.only(kept)
        return replace(self.only(kept), velocities=velocities.merged(self.velocities, kept))


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the user says of a source. `import_dataset` describes each."""

    rgb: str | None = None
    depth: str | None = None
    cameras: Mapping[str, str] | None = None
    pose: str | None = None
    action: str | None = None
    clock: str | None = None
    split: Path | None = None
    goal: str | None = None
    wants_depth: bool = True


class Source(ABC):
    """The reader of one format. It is pickled to the workers, so it does not keep its index."""

    episodes_per_shard: ClassVar[int] = 64
    usual_rate: ClassVar[float | None] = None
    crops_frames: ClassVar[bool] = False
    """If so, its own loader takes the middle of a frame that has other proportions."""

    def __init__(self, place: Place, choices: Choices) -> None:
        self.place = place
        self.choices = choices

    @property
    def folder(self) -> Path:
        return Path(self.place)

    @abstractmethod
    def listing(self) -> list[Listed]:
        """Return the episodes, in an order that follows from their names alone."""

    @abstractmethod
    def read(self, episode: Listed) -> Iterator[Recording]:
        """Yield an episode's recordings. Most have one. Any error leaves that episode out."""

    @abstractmethod
    def files(self, episode: Listed) -> list[str | Path]:
        """Return the local files that an episode is read from, by which a rerun tells a change."""

    def without_own_path(self, text: str) -> str:
        """Return a message for the account, which travels with the dataset."""
        if isinstance(self.place, Path):
            for path in (self.folder.resolve(), self.folder.absolute(), self.folder):
                if len(path.parts) > 1:
                    text = text.replace(str(path), path.name)
        return text

    def shared_details(self) -> Any:
        """Return what else of its index decides how all episodes are read."""
        return None

    def has_discrete_actions(self, episodes: list[Listed]) -> bool:
        return False

    def close(self) -> None:  # noqa: B027
        """Close any files that it has kept open."""

    def first_pictures(self, episode: Listed) -> dict[str, Picture]:
        """Return a picture from each camera, which shows what a dataset of them will store."""
        recording = next(self.read(episode))
        first = recording.frame_numbers[:1]
        return {name: next(pictures(first)) for name, pictures in recording.cameras.items()}

    def protocol(self, episode: Listed) -> tuple[Protocol, bool]:
        """Return the protocol that it was recorded under, and whether that is only assumed."""
        return load_protocol(SMALL_CAMERA_PROTOCOL), True

    def overview(self) -> dict[str, Any]:
        """Return what `onav inspect` shows."""
        episodes = self.listing()
        return {
            "episodes": len(episodes),
            "scenes": len({episode.scene for episode in episodes}),
            "unusable": sum(episode.problem is not None for episode in episodes),
        }


def labels_of_shifted(written: np.ndarray) -> np.ndarray:
    """Return the labels of actions that begin with -1, and each name what led to their frame."""
    if not len(written) or written[0] != -1:
        raise Unusable("faulty actions", "its actions do not begin with -1, as this format's do")
    return np.append(written[1:], Action.STOP)


def poses_facing(positions: np.ndarray, ahead: np.ndarray) -> np.ndarray:
    """Return a recording's poses from the body's positions and its forward axes, both [T, 3]."""
    yaw = np.arctan2(ahead[:, 1], ahead[:, 0])
    return np.column_stack([positions[:, :2], yaw, positions[:, 2]])
