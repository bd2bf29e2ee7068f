"""The file that a test split's leaderboard takes."""

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from onav.formats.evaluation import PREDICTION_LINES_FILE, PREDICTIONS_FILE
from onav.support.errors import OnavError
from onav.support.files import write_bytes, write_json_lines
from onav.tasks.split import Split


def predictions_file(split: Split) -> str:
    """Return the file's name. Refuse episodes that the leaderboard could not tell apart."""
    episodes = split.episodes
    if len({episode.episode_id for episode in episodes}) < len(episodes):
        raise OnavError("A leaderboard knows an episode by its id, and these episodes' ids repeat.")
    text_ids = {episode.text_id for episode in episodes}
    if text_ids == {None}:
        return PREDICTIONS_FILE
    if len(text_ids - {None}) < len(episodes):
        raise OnavError("RxR's leaderboard needs an instruction_id of its own for each episode.")
    return PREDICTION_LINES_FILE


def write_predictions(path: Path, split: Split, predictions: Mapping[str, Any]) -> None:
    """Write predictions by their episodes' ids, or for RxR a line with each instruction's path."""
    if path.name == PREDICTIONS_FILE:
        write_bytes(path, msgspec.json.encode(predictions))
        return
    lines = []
    for episode in sorted(split.episodes, key=lambda episode: episode.text_id or 0):
        if episode.episode_id in predictions:  # One that crashed the simulator has none.
            positions = (step["position"] for step in predictions[episode.episode_id])
            visited = [position for position, _ in groupby(positions)]
            lines.append({"instruction_id": episode.text_id, "path": visited})
    write_json_lines(path, lines)
