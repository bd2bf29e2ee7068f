"""`onav houses`: seeded houses with train, val and test episodes in different ones."""

from functools import partial
from pathlib import Path

import numpy as np

from onav.scenes.episodes import GOAL_TABLE, Floor
from onav.scenes.house import furnish
from onav.scenes.house_files import as_mesh, write_dataset_config, write_scene
from onav.scenes.layout import draw_layout
from onav.sim.builtin.walkable import find_walkable
from onav.spec.protocol import SMALL_CAMERA_PROTOCOL, Body, load_protocol
from onav.support.children import call_in_children
from onav.support.errors import OnavError
from onav.support.files import locked
from onav.support.fingerprints import fingerprint, stable_seed
from onav.support.hardware import usable_cores
from onav.support.ledger import Ledger
from onav.support.outputs import Output
from onav.support.process_state import restores_process_state
from onav.support.progress import Progress
from onav.tasks.episode_file import write_episode_file

_GENERATOR_VERSION = 1
_DATASET_CONFIG = "houses/houses.scene_dataset_config.json"
_SCENE_ENDINGS = ("basis.glb", "semantic.glb", "semantic.txt")
_FEWEST_ROOMS, _MOST_ROOMS = 4, 16
_HOUSES_PER_WORKER = 10  # Fewer are not worth starting one.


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
) -> None:
    """Generate furnished houses and their episodes.

    A house depends only on the seed, its split, its number and the range of rooms.

    Args:
        out: Gets scenes/, and a folder of episodes for each split.
        train: Houses in the train split.
        val: Houses in the val split.
        test: Houses in the test split.
        episodes_per_house: In every split.
        min_rooms: The fewest in a house.
        max_rooms: The most in a house.
        seed: Another gives other houses.
        timeout: Seconds after which a worker that finishes no house ends the job.
    """
    counts = {"train": train, "val": val, "test": test}
    if not _FEWEST_ROOMS <= min_rooms <= max_rooms <= _MOST_ROOMS:
        raise OnavError(
            f"Houses have {_FEWEST_ROOMS} to {_MOST_ROOMS} rooms; --min_rooms {min_rooms} and "
            f"--max_rooms {max_rooms} are not a range within that."
        )
    if min(counts.values()) < 0 or sum(counts.values()) == 0 or episodes_per_house < 1:
        raise OnavError("Ask for at least one house, and at least one episode in each.")
    splits, rooms = [split for split, count in counts.items() if count], (min_rooms, max_rooms)
    output = Output(out, "houses", unused=counts.keys() - splits)
    folder, body = output.folder, load_protocol(SMALL_CAMERA_PROTOCOL).body
    writers, files = {}, {}
    for split in splits:
        for number in range(counts[split]):
            name = fingerprint((_GENERATOR_VERSION, seed, rooms, split, number))[:11]
            stem, content = (
                f"houses/{split}/{number:05d}-{name}/{name}",
                f"{split}/content/{name}.json.gz",
            )
            files[name] = [*(f"scenes/{stem}.{ending}" for ending in _SCENE_ENDINGS), content]
            writers[name] = partial(
                _write_house,
                folder / "scenes",
                rooms,
                episodes_per_house,
                body,
                f"{stem}.basis.glb",
                folder / content,
            )
    split_files = [f"{split}/{split}.json.gz" for split in splits]
    ledger = Ledger(output, files, type(None), [f"scenes/{_DATASET_CONFIG}", *split_files])

    def write(names: list[str]) -> None:
        workers = min(usable_cores(), len(names) // _HOUSES_PER_WORKER)
        with Progress("houses", len(files), len(files) - len(names)) as progress:
            for done in call_in_children([writers[name] for name in names], workers, timeout):
                ledger.keep(names[done], b"null")
                progress.advance()

    def complete() -> None:
        write_dataset_config(folder / "scenes" / _DATASET_CONFIG, splits)
        for name in split_files:
            write_episode_file(folder / name, GOAL_TABLE, [], {})

    settings = {"generator": _GENERATOR_VERSION, "seed": seed, "rooms": rooms, **counts}
    with locked(folder / ".locks" / "houses", f"Another process is writing houses into {folder}."):
        output.claim({**settings, "episodes_per_house": episodes_per_house}, {})
        ledger.carry_out(write, complete)


def _write_house(
    scenes: Path,
    rooms: tuple[int, int],
    episode_count: int,
    body: Body,
    scene_id: str,
    content: Path,
) -> None:
    random = np.random.default_rng(stable_seed(scene_id))
    room_count = int(random.integers(rooms[0], rooms[1] + 1))
    starts = None
    while starts is None:
        layout = draw_layout(random, room_count)
        if layout is None:
            continue
        things = furnish(random, layout)
        if not {thing.category for thing in things} >= GOAL_TABLE.keys():
            continue
        mesh = as_mesh(things)
        floor = Floor(find_walkable(mesh.triangles, body), layout)
        starts = floor.far_starts(things) if floor.reaches_every_room else None
    episodes = floor.draw_episodes(random, starts, episode_count)
    path = scenes / scene_id
    write_scene(path, things, mesh)
    goals = {
        f"{path.name}_{category}": [
            floor.goal_entry(object_id, thing)
            for object_id, thing in enumerate(things, start=1)
            if thing.category == category
        ]
        for category in GOAL_TABLE
    }
    scene = {
        "scene_id": scene_id,
        "scene_dataset_config": f"./data/scene_datasets/{_DATASET_CONFIG}",
    }
    entries = [{"episode_id": str(i), **scene, **episode} for i, episode in enumerate(episodes)]
    write_episode_file(content, GOAL_TABLE, entries, goals)
