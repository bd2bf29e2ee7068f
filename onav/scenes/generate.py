"""`onav houses`: seeded houses, with the train, val and test episodes in different ones."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from onav.jobs.ledger import Ledger
from onav.jobs.outputs import Output
from onav.jobs.pool import call_in_children
from onav.scenes.box_house import BoxHouses
from onav.scenes.house_files import DATASET_CONFIG, write_dataset_config
from onav.scenes.house_kind import HouseId, HouseKind, HouseRequest
from onav.spec.protocol import load_protocol
from onav.support import limits
from onav.support.components import import_class
from onav.support.errors import OnavError
from onav.support.files import as_paths, local_path, locked
from onav.support.fingerprints import fingerprint
from onav.support.hardware import usable_cores
from onav.support.process_state import public_function
from onav.support.progress import Progress
from onav.tasks.episode_file import write_episode_file
from onav.tasks.recognition import TASKS, to_state

HouseTask = Literal["objectnav", "ovon", "pointnav", "imagenav", "instance-imagenav", "vln"]

_FURNISHED_HOMES = "onav.contrib.furnished.homes.job.FurnishedHomes"
_GENERATOR_VERSION = 1
_FEWEST_ROOMS = 4
_MOST_ROOMS = 16
_MOST_FLOORS = 3
_HOUSES_PER_WORKER = 10  # Fewer are not worth starting a worker for.
_OPTIONAL_FOLDERS = {
    *("train", "val", "test", "val_synonyms", "test_synonyms"),
    *("furniture", "train_hm3d", "val_hm3d", "test_hm3d"),
}
"""Where a job does not write one of these, the user may have a folder of that name."""


@public_function
def make_houses(
    out: str | Path,
    *,
    train: int = 100,
    val: int = 20,
    test: int = 0,
    episodes_per_house: int = 10,
    min_rooms: int = 4,
    max_rooms: int = 6,
    seed: int = 0,
    timeout: float = 600.0,
    task: HouseTask = "objectnav",
    furniture: str | Path | Sequence[str | Path] = (),
    floors: int = 1,
) -> None:
    """Generate houses and their episodes, with furniture of boxes or of real models.

    A house depends only on the seed, its split, its number, its rooms, floors and furniture.

    Args:
        out: The folder to write. It gets scenes/, and a folder of episodes for each split.
        train: The number of houses in the train split.
        val: The number of houses in the val split.
        test: The number of houses in the test split.
        episodes_per_house: The number of episodes in each house, in every split.
        min_rooms: The fewest rooms on a floor.
        max_rooms: The most rooms on a floor.
        seed: Another seed gives other houses.
        timeout: The seconds after which a worker that finishes no house ends the job.
        task: The episodes' task. `ovon` is ObjectNav with several names for each category, and adds
            splits with synonyms that training lacks. `vln` has templated instructions.
        furniture: Sweet Home 3D libraries (.sh3f), or folders of models with a furniture.csv. With
            these, houses are laid out as people build them, and each split has models of its own.
        floors: The number of floors, which stairs or ramps join. Only Habitat runs more than one.
    """
    if task not in get_args(HouseTask):
        raise OnavError(f"There is no task {task}. Choose from: {', '.join(get_args(HouseTask))}.")
    if not timeout > 0:
        raise OnavError(f"--timeout must be positive, and not {timeout}.")
    counts = {"train": train, "val": val, "test": test}
    request = HouseRequest(
        out=local_path(out),
        splits=[split for split, count in counts.items() if count],
        task=task,
        protocol=load_protocol(TASKS.get(task, TASKS["objectnav"]).in_houses),
        rooms=(min_rooms, max_rooms),
        floors=floors,
        episodes_per_house=episodes_per_house,
        furniture=as_paths(furniture),
    )
    _check_sizes(request, counts)
    kind = _kind_for(request)
    final_files = _final_files(kind)
    unused = _OPTIONAL_FOLDERS - {file.partition("/")[0] for file in final_files}
    output = Output(out, "houses", request.furniture, unused=unused)
    if output.is_blank:
        kind.check_inputs()

    settings = {"generator": _GENERATOR_VERSION, "seed": seed, "rooms": request.rooms, **counts}
    if task != "objectnav":
        settings["task"] = task
    settings |= {**kind.settings, "episodes_per_house": episodes_per_house}
    sources = kind.input_digests()
    houses = _name_houses(kind, counts, seed)
    pieces = kind.assets | {name: kind.files_of(house) for name, house in houses.items()}
    ledger = Ledger(output, pieces, type(None), final_files)
    busy = f"Another process is writing houses into {output.folder}."
    with locked(output.folder / ".locks" / "houses", busy):
        output.claim(settings, sources)
        write_pieces = partial(_write_pieces, kind, houses, ledger, timeout)
        ledger.carry_out(write_pieces, partial(_write_final_files, kind))


def _check_sizes(request: HouseRequest, counts: dict[str, int]) -> None:
    min_rooms, max_rooms = request.rooms
    if not _FEWEST_ROOMS <= min_rooms <= max_rooms <= _MOST_ROOMS:
        raise OnavError(
            f"Houses have {_FEWEST_ROOMS} to {_MOST_ROOMS} rooms; --min_rooms {min_rooms} and "
            f"--max_rooms {max_rooms} are not a range within that."
        )
    if min(counts.values()) < 0 or not request.splits or request.episodes_per_house < 1:
        raise OnavError("Ask for at least one house, and at least one episode in each.")
    limits.HOUSES.check(sum(counts.values()), "The sum of --train, --val and --test")
    limits.SCENE_EPISODES.check(request.episodes_per_house, "--episodes_per_house")
    if not 1 <= request.floors <= _MOST_FLOORS:
        raise OnavError(
            f"Houses have 1 to {_MOST_FLOORS} floors, and not --floors {request.floors}."
        )


def _kind_for(request: HouseRequest) -> HouseKind:
    if request.furniture:
        return import_class(_FURNISHED_HOMES, HouseKind)(request)  # type: ignore[type-abstract]
    return BoxHouses(request)


def _name_houses(kind: HouseKind, counts: dict[str, int], seed: int) -> dict[str, HouseId]:
    """Name each house by all that it depends on. Its name then seeds it."""
    houses = {}
    for split, count in counts.items():
        for number in range(count):
            identity = (_GENERATOR_VERSION, seed, kind.request.rooms, split, number)
            name = fingerprint((*identity, *kind.settings.values()))[:11]
            houses[name] = HouseId(split, number, name)
    return houses


def _write_pieces(
    kind: HouseKind,
    houses: dict[str, HouseId],
    ledger: Ledger[None],
    timeout: float,
    waiting: list[str],
) -> None:
    """Write the assets among `waiting`, and then the houses, which may need them."""

    def call_all(label: str, calls: dict[str, Callable[[], None]], total: int) -> None:
        names = list(calls)
        workers = min(usable_cores(), len(calls) // _HOUSES_PER_WORKER)
        with Progress(label, total, total - len(calls)) as progress:
            for done in call_in_children(list(calls.values()), workers, timeout):
                ledger.keep(names[done], b"null")
                progress.advance()

    calls = {name: kind.asset_writer(name) for name in waiting if name in kind.assets}
    if calls:
        call_all("furniture", calls, len(kind.assets))
    calls = {name: kind.house_writer(houses[name]) for name in waiting if name in houses}
    call_all("houses", calls, len(houses))


def _split_files(kind: HouseKind) -> dict[str, dict[str, int]]:
    """Return the main file of each folder of episodes, with its goal table."""
    files = {}
    for split in kind.request.splits:
        for folder, table in kind.goal_tables(split).items():
            files[f"{folder}/{folder}.json.gz"] = table
    return files


def _final_files(kind: HouseKind) -> list[str]:
    return [*kind.final_files, f"scenes/{DATASET_CONFIG}", *_split_files(kind)]


def _write_final_files(kind: HouseKind) -> None:
    request = kind.request
    kind.write_final_files()
    write_dataset_config(request.out / "scenes" / DATASET_CONFIG, request.splits)
    for file, table in _split_files(kind).items():
        write_episode_file(request.out / file, table, [], {}, further=to_state(request.protocol))
