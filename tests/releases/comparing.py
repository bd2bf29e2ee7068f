"""Comparing what onav gives now with what a release gave."""

from contextlib import contextmanager

import pytest


def assert_holds(now, then, place="", tolerance=1e-4):
    """All that the release gave is still given. More may have been added."""
    if isinstance(then, dict):
        if then.get("scenes") == 1 and "metrics" in then:  # One scene no longer gets an interval.
            means = {name: {"mean": each["mean"]} for name, each in then["metrics"].items()}
            then = then | {"metrics": means}
        assert then.keys() <= now.keys(), f"{place} lacks {then.keys() - now.keys()}"
        for key in then:
            if key == "version" and isinstance(then[key], int):  # What is written now is newer.
                assert now[key] >= then[key], f"{place} has an older version"
            else:
                assert_holds(now[key], then[key], f"{place}.{key}", tolerance)
    elif isinstance(then, list):
        assert len(now) == len(then), f"{place} is {now}, and was {then}"
        for number, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{place}[{number}]", tolerance)
    else:
        if isinstance(then, float):
            then = pytest.approx(then, rel=tolerance, abs=tolerance)
        assert now == then, f"{place} is {now!r}, and was {then!r}"


@contextmanager
def untouched(files):
    """None of these files may be written again, even with the same content."""
    times = {file: file.stat().st_mtime_ns for file in files}
    yield
    for file, time in times.items():
        assert file.stat().st_mtime_ns == time, f"{file} was written again"
