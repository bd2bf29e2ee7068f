"""What earlier releases stored in folders of episodes and of furnished homes."""

import io
from pathlib import Path

import numpy as np

from onav.support.json_files import read_json


def lacks_placement_rule(job_file: Path) -> bool:
    """Return True if release 2's `onav episodes` wrote this job file.

    It could put episodes on roofs, walls or furniture, and recorded no rule for placing them.
    """
    return job_file.exists() and "placement" not in read_json(job_file, dict)


def read_model_signature(stream: io.BufferedReader) -> np.ndarray | None:
    """Read the last array of a baked model's file. Return None for release 2, which stored none."""
    if not stream.peek(1):
        return None
    return np.asarray(np.load(stream))
