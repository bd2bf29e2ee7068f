"""The demonstrator in generated episodes that change floor: python -m benchmarks.stairs OUT

It needs Habitat. An episode counts if none of its goals is on the floor where it starts.
"""

import gzip
import json
import sys
from pathlib import Path
from typing import Any

import onav
from onav.tasks.episode_file import goal_prefix, write_gzipped_json

EPISODES = 200
_HOUSES = 64


def changes_floor(episode: dict[str, Any], content: dict[str, Any]) -> bool:
    """`content` is the episode's file, of any task of generated houses."""
    if episode["goals"]:
        places = [goal["position"] for goal in episode["goals"]]
    else:
        key = goal_prefix(episode["scene_id"]) + episode["object_category"]
        views = (goal["view_points"][0] for goal in content["goals_by_category"][key])
        places = [view["agent_state"]["position"] for view in views]
    return all(abs(place[1] - episode["start_position"][1]) > 1 for place in places)


def keep_those_that_change_floor(split: Path, out: Path) -> None:
    """Copy the split in the folder `split` to `out`, with only those episodes."""
    for file in sorted(split.rglob("*.json.gz")):
        content = json.loads(gzip.decompress(file.read_bytes()))
        kept = [episode for episode in content["episodes"] if changes_floor(episode, content)]
        if kept or not content["episodes"]:
            write_gzipped_json(out / file.relative_to(split), content | {"episodes": kept})


if __name__ == "__main__":
    out = Path(sys.argv[1])
    onav.make_houses(out / "houses", train=0, val=0, test=_HOUSES, floors=2)
    keep_those_that_change_floor(out / "houses" / "test", out / "changing")
    where = (out / "changing", out / "houses" / "scenes")
    tally = onav.record(*where, out / "demos", limit=EPISODES)
    assert tally is not None
    print(f"{tally['successes']} of {tally['demonstrations']} succeed, in {tally['steps']:,} steps")
