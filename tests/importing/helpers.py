import numpy as np

import onav
from benchmarks.sources.drives import made_up, poses_of
from onav.formats.dataset import Dataset
from onav.formats.manifest import TABLE

HERE = onav.Runtime(workers=0)
ACTIONS = np.array([1, 1, 1, 2, 2, 1, 1, 3, 1, 1, 1, 0])


def imported(kind, source, out, **options):
    """Return the account and the dataset."""
    account = onav.import_dataset(kind, source, out, **{"runtime": HERE} | options)
    return account, Dataset(out)


def walks(count, turn_degrees=15, actions=ACTIONS):
    poses = poses_of(actions, turn_degrees)[:-1]
    return [made_up(poses, actions, seed=seed) for seed in range(count)]


def arc(steps, metres=0.2, radians=0.05):
    yaw = radians * np.arange(steps)
    radius = metres / radians
    return np.column_stack([radius * np.sin(yaw), radius - radius * np.cos(yaw), yaw])


def files_of(dataset, entry, name="rgb"):
    return dataset.read_files(entry, dataset.read(entry)[name + TABLE])


def frame_numbers(dataset, drive):
    """Which of the drive's frames each demonstration holds."""
    numbers = {jpeg: number for number, jpeg in enumerate(drive.jpegs)}
    return [[numbers[file] for file in files_of(dataset, entry)] for entry in dataset.entries]


def poses_in(dataset, entry):
    stored = dataset.read(entry)
    return np.column_stack([stored["gps"] * (1, -1), np.unwrap(stored["compass"])])
