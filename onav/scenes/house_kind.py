"""What `onav houses` needs to know of a kind of house, such as box houses or furnished homes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from onav.spec.protocol import Protocol


class HouseRequest(NamedTuple):
    """The options of `onav houses` that decide what is in each house."""

    out: Path
    splits: list[str]
    task: str
    protocol: Protocol
    rooms: tuple[int, int]
    """The fewest and the most rooms on a floor."""
    floors: int
    episodes_per_house: int
    furniture: tuple[Path, ...]


class HouseId(NamedTuple):
    """One house of the job. It names the house's files, relative to `--out`."""

    split: str
    number: int
    name: str

    @property
    def scene_id(self) -> str:
        return self.scene_file().removeprefix("scenes/")

    def scene_file(self, ending: str = "basis.glb") -> str:
        return f"scenes/houses/{self.split}/{self.number:05d}-{self.name}/{self.name}.{ending}"

    def episode_file(self, folder: str, mark: str = "") -> str:
        return f"{folder}/content/{self.name}{mark}.json.gz"


class HouseKind(ABC):
    """A way to build houses. Its constructor refuses a request that it cannot meet.

    The job makes the assets first, then the houses, and then the final files.

    Attributes:
        settings: The settings that give other houses. They go into job.json and the houses' names.
        assets: The files of each thing that all houses share, such as a baked model, by its name.
        final_files: The files that `write_final_files` writes.
    """

    scene_endings: tuple[str, ...] = ("basis.glb", "semantic.glb", "semantic.txt")

    def __init__(self, request: HouseRequest) -> None:
        self.request = request
        self.settings: dict[str, object] = {}
        self.assets: dict[str, list[str]] = {}
        self.final_files: list[str] = []

    @abstractmethod
    def goal_tables(self, split: str) -> dict[str, dict[str, int]]:
        """Return the folders that get a split's episodes, each with its categories' task ids."""

    @abstractmethod
    def house_writer(self, house: HouseId) -> Callable[[], None]:
        """Return a call that writes the house's files. It is pickled for a worker."""

    def files_of(self, house: HouseId) -> list[str]:
        scene_files = [house.scene_file(ending) for ending in self.scene_endings]
        episode_files = [house.episode_file(folder) for folder in self.goal_tables(house.split)]
        return scene_files + episode_files

    def asset_writer(self, name: str) -> Callable[[], None]:
        """Return a call that writes one of `assets`. It is pickled for a worker."""
        raise NotImplementedError

    def input_digests(self) -> dict[str, str]:
        """Return a digest of each input, which a rerun must match."""
        return {}

    def check_inputs(self) -> None:  # noqa: B027
        """Refuse faulty inputs. It is called only while the folder has no finished work."""

    def write_final_files(self) -> None:  # noqa: B027
        """Write `final_files`, once all the houses are there."""
