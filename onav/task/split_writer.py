"""Writing splits in the layout that habitat-lab reads."""

import gzip
from pathlib import Path
from typing import Any

import msgspec

from onav.support.files import write_bytes


def write_episode_file(
    path: Path,
    goal_table: dict[str, int],
    episodes: list[Any],
    goals_by_category: dict[str, Any],
    annotation_table: dict[str, Any] | None = None,
    **provenance: Any,
) -> None:
    content = {
        "category_to_task_category_id": goal_table,
        "category_to_scene_annotation_category_id": annotation_table or goal_table,
        "goals_by_category": goals_by_category,
        "episodes": episodes,
        **provenance,
    }
    write_bytes(path, gzip.compress(msgspec.json.encode(content), compresslevel=3, mtime=0))
