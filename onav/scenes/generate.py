"""`onav houses`: seeded houses with train, val and test episodes in different ones."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from onav.jobs.children import call_in_children
from onav.jobs.ledger import Ledger
from onav.jobs.outputs import Output
from onav.scenes.box_house import write_house
from onav.scenes.episodes import GOAL_TABLE
from onav.scenes.house_files import DATASET_CONFIG, write_dataset_config
from onav.spec.protocol import load_protocol
from onav.support import limits
from onav.support.errors import OnavError
from onav.support.extras import require_extra
from onav.support.files import as_paths, local_path, locked
from onav.support.fingerprints import fingerprint
from onav.support.hardware import usable_cores
from onav.support.process_state import restores_process_state
from onav.support.progress import Progress
from onav.tasks.episode_file import GROUND_TRUTH, write_episode_file
from onav.tasks.recognition import TASKS, to_state

if TYPE_CHECKING:
    from onav.contrib.furnished.homes.job import Furniture

_GENERATOR_VERSION = 1
_SCENE_ENDINGS = ("basis.glb", "semantic.glb", "semantic.txt")
_FEWEST_ROOMS, _MOST_ROOMS = 4, 16
_MOST_FLOORS = 3
_HOUSES_PER_WORKER = 10  # Fewer are not worth starting one.

HouseTask = Literal["objectnav", "ovon", "pointnav", "imagenav", "instance-imagenav", "vln"]
_EXTRA_MODULES = ("fast_simplification", "javaproperties", "skimage")
_ALL_ENDINGS = ("", "_synonyms", "_hm3d")


class _House(NamedTuple):
    split: str
    scene_id: str
    contents: list[Path]


@restores_process_state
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
        out: Gets scenes/, and a folder of episodes for each split.
        train: Houses in the train split.
        val: Houses in the val split.
        test: Houses in the test split.
        episodes_per_house: In every split.
        min_rooms: The fewest on a floor.
        max_rooms: The most on a floor.
        seed: Another gives other houses.
        timeout: Seconds after which a worker that finishes no house ends the job.
        task: Of the episodes. `ovon` is ObjectNav with several names for each category, and adds
            splits with synonyms that training lacks. `vln` has templated instructions.
        furniture: Sweet Home 3D libraries (.sh3f), or folders of models with a furniture.csv. With
            these, houses are laid out as people build them, and each split has models of its own.
        floors: In each house, joined by stairs or ramps. Only Habitat runs more than one.
    """
    if task not in get_args(HouseTask):
        raise OnavError(f"There is no task {task}. Choose from: {', '.join(get_args(HouseTask))}.")
    counts = {"train": train, "val": val, "test": test}
    if not _FEWEST_ROOMS <= min_rooms <= max_rooms <= _MOST_ROOMS:
        raise OnavError(
            f"Houses have {_FEWEST_ROOMS} to {_MOST_ROOMS} rooms; --min_rooms {min_rooms} and "
            f"--max_rooms {max_rooms} are not a range within that."
        )
    if min(counts.values()) < 0 or sum(counts.values()) == 0 or episodes_per_house < 1:
        raise OnavError("Ask for at least one house, and at least one episode in each.")
    limits.HOUSES.check(train + val + test, "The sum of --train, --val and --test")
    limits.SCENE_EPISODES.check(episodes_per_house, "--episodes_per_house")
    if not timeout > 0:
        raise OnavError(f"--timeout must be positive, and not {timeout}.")
    splits, rooms = [split for split, count in counts.items() if count], (min_rooms, max_rooms)
    libraries = as_paths(furniture)
    _check_floors(floors, task, libraries)
    models = _open_furniture(libraries, local_path(out), splits, task) if libraries else None
    tables = {split: _goal_tables(task, split, models) for split in splits}
    folders = {name: table for each in tables.values() for name, table in each.items()}
    unused = {split + ending for split in counts for ending in _ALL_ENDINGS} - folders.keys()
    output = Output(out, "houses", libraries, unused=unused | (set() if models else {"furniture"}))
    if models and output.is_blank:
        models.refuse_absent_files()
    folder, protocol = output.folder, load_protocol(TASKS.get(task, TASKS["objectnav"]).in_houses)
    settings = {"generator": _GENERATOR_VERSION, "seed": seed, "rooms": rooms, **counts}
    settings |= {} if task == "objectnav" else {"task": task}
    settings |= {} if floors == 1 else {"floors": floors}
    settings |= {"furniture": models.fingerprint} if models else {}
    endings = [*_SCENE_ENDINGS, *([models.scene_ending] if models else [])]
    variety = [settings[name] for name in ("furniture", "floors") if name in settings]
    houses, files = {}, dict(models.files) if models else {}
    for split in splits:
        for number in range(counts[split]):
            identity = (_GENERATOR_VERSION, seed, rooms, split, number)
            name = fingerprint((*identity, *variety))[:11]
            stem = f"houses/{split}/{number:05d}-{name}/{name}"
            contents = [f"{each}/content/{name}.json.gz" for each in tables[split]]
            contents += [f"{split}/content/{name}{GROUND_TRUTH}.json.gz"] * (task == "vln")
            files[name] = [*(f"scenes/{stem}.{ending}" for ending in endings), *contents]
            houses[name] = _House(split, f"{stem}.basis.glb", [folder / each for each in contents])
    final_files = [*([models.credits] if models else []), f"scenes/{DATASET_CONFIG}"]
    ledger = Ledger(output, files, type(None), final_files + [f"{n}/{n}.json.gz" for n in folders])

    def writer(name: str) -> Callable[[], None]:
        split, where = houses[name].split, houses[name][1:]
        if models:
            return models.home_writer(split, protocol.body, rooms, episodes_per_house, *where)
        sizes = (rooms, floors, episodes_per_house)
        return partial(write_house, folder / "scenes", *sizes, task, protocol, *where)

    def do(label: str, calls: dict[str, Callable[[], None]], total: int) -> None:
        names, workers = list(calls), min(usable_cores(), len(calls) // _HOUSES_PER_WORKER)
        with Progress(label, total, total - len(calls)) as progress:
            for done in call_in_children(list(calls.values()), workers, timeout):
                ledger.keep(names[done], b"null")
                progress.advance()

    def write(names: list[str]) -> None:
        if models and (unbaked := {n: models.baker(n) for n in names if n not in houses}):
            do("furniture", unbaked, len(models.files))
        do("houses", {name: writer(name) for name in names if name in houses}, len(houses))

    def complete() -> None:
        if models:
            models.write_credits()
        write_dataset_config(folder / "scenes" / DATASET_CONFIG, splits)
        for name, table in folders.items():
            path = folder / name / f"{name}.json.gz"
            write_episode_file(path, table, [], {}, further=to_state(protocol))

    sources = models.sources if models else {}
    with locked(folder / ".locks" / "houses", f"Another process is writing houses into {folder}."):
        output.claim({**settings, "episodes_per_house": episodes_per_house}, sources)
        ledger.carry_out(write, complete)


def _check_floors(floors: int, task: str, libraries: Sequence[Path]) -> None:
    if not 1 <= floors <= _MOST_FLOORS:
        raise OnavError(f"Houses have 1 to {_MOST_FLOORS} floors, and not --floors {floors}.")
    if floors > 1 and libraries:
        raise OnavError("Homes with --furniture have one floor. Leave out that or --floors.")
    if floors > 1 and task == "vln":
        raise OnavError("Templated instructions keep to one floor. Leave out --floors.")


def _open_furniture(
    libraries: Sequence[Path], out: Path, splits: Sequence[str], task: str
) -> "Furniture":
    if task != "objectnav":
        raise OnavError(
            "--furniture makes ObjectNav episodes. For PointNav or ImageNav in those homes, run "
            "`onav episodes` on their scenes."
        )
    require_extra("furniture", "--furniture", *_EXTRA_MODULES)
    from onav.contrib.furnished.homes.job import Furniture

    return Furniture(libraries, out, splits)


def _goal_tables(task: str, split: str, models: "Furniture | None") -> dict[str, dict[str, int]]:
    """By the folders that have the split's episodes."""
    if models:
        return {split + ending: table for ending, table in models.goal_tables.items()}
    if task == "ovon" and split != "train":
        return {split: {}, f"{split}_synonyms": {}}
    return {split: GOAL_TABLE if task == "objectnav" else {}}
