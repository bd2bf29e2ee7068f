"""Reading a recording's frames into the files that are stored, and finding those of no use."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from onav.ingest.importing.account import Outcome
from onav.ingest.importing.faults import unusable_if_failing
from onav.ingest.importing.pictures import FrameStore
from onav.ingest.importing.source import Recording, Unusable
from onav.ingest.recording_checks import (
    check_depth_units,
    known_poses,
    stalled_camera,
    stalls_of_camera,
)
from onav.jobs.children import still_working

Files = dict[str, list[bytes]]
"""These are each camera's stored files, one for each step."""
_Faults = dict[int, Unusable]
"""This has what is wrong with a frame, by its number in the source."""

_DAMAGED = "damaged frame"
_DEPTH_SAMPLES = 16
"""Depth's unit is judged by a grid of about so many rows and columns of each frame."""


def with_frames(
    recording: Recording, stores: Mapping[str, FrameStore], outcome: Outcome
) -> Iterator[tuple[Recording, Files]]:
    """Yield a recording with its files. One without a goal is cut around frames of no use."""
    numbers, firsts, places = np.unique(
        recording.frame_numbers, return_index=True, return_inverse=True
    )
    faults: _Faults = {}
    files: Files = {}
    for name, store in stores.items():
        distinct = _files_of(name, store, recording, numbers, faults, outcome)
        faults |= _stalls(name, store, recording, firsts, distinct)
        files[name] = [distinct[place] for place in places.tolist()]
    if not faults:
        yield recording, files
        return

    first_fault = faults[min(faults)]
    if recording.goals:
        raise first_fault
    outcome.problem = outcome.problem or str(first_fault)
    faulty_steps = np.flatnonzero(np.isin(recording.frame_numbers, list(faults))).tolist()
    for before, end in pairwise([-1, *faulty_steps, len(recording)]):
        steps = slice(before + 1, end)
        length = end - steps.start
        if end < len(recording):
            reason = faults[recording.frame_numbers[end]].reason
            outcome.drop(reason, 1)
            if length:
                outcome.cut(reason)
        if length > 1:
            yield recording.only(steps), {name: each[steps] for name, each in files.items()}
        else:
            outcome.drop(first_fault.reason, length)


def _files_of(
    name: str,
    store: FrameStore,
    recording: Recording,
    numbers: np.ndarray,
    faults: _Faults,
    outcome: Outcome,
) -> list[bytes]:
    """Return the file of each of these frames. One that has none gets a fault, and is empty."""
    files: list[bytes] = []
    depths = []
    with unusable_if_failing():
        for number, picture in zip(numbers.tolist(), recording.cameras[name](numbers), strict=True):
            still_working()
            if store.can_copy(picture):
                files.append(picture)
                outcome.files_copied += 1
                continue
            if store.codec.modality == "depth":
                stride = max(1, len(picture) // _DEPTH_SAMPLES)
                depths.append(np.asarray(picture)[::stride, ::stride].flatten())
            try:
                with unusable_if_failing(_DAMAGED):
                    files.append(store.encoded(picture))
                outcome.files_encoded += 1
            except Unusable as fault:
                faults[number] = Unusable(fault.reason, f"{name} frame {number}: {fault}")
                files.append(b"")
    if depths:
        with unusable_if_failing("faulty depth"):
            check_depth_units(name, np.concatenate(depths))
    return files


def _stalls(
    name: str, store: FrameStore, recording: Recording, steps: np.ndarray, files: list[bytes]
) -> _Faults:
    """Return the frames that a stalled camera repeated. `files` are those of these steps."""
    repeats = [bool(file) and file == later for file, later in pairwise(files)]
    if not any(repeats):
        return {}
    planar = None if recording.poses is None else recording.planar_poses
    poses = known_poses(planar, recording.actions)[steps]
    numbers = recording.frame_numbers[steps].tolist()
    with unusable_if_failing(_DAMAGED):
        stalls = stalls_of_camera(repeats, poses, lambda at: store.codec.decompress(files[at]))
    faults: _Faults = {}
    for stall in stalls:
        problem = stalled_camera(name, numbers[stall[0] - 1], numbers[stall[-1]])
        faults |= {numbers[place]: Unusable("stalled camera", problem) for place in stall}
    return faults
