import pytest

import onav
from tests.helpers import HERE


@pytest.fixture(scope="session")
def short(once, houses, demos):
    """A dataset whose protocol ends episodes early, so that untrained policies take little time."""

    def make(folder):
        folder.mkdir()
        (folder / "short.yaml").write_text("base: hm3d-small\nmax_steps: 25\n")
        small = {"width": 16, "height": 12}
        overrides = {"encoders": {"rgb": small, "depth": small}, "packing.overlong": "cut"}
        options = {"protocol": folder / "short.yaml", "overrides": overrides, "runtime": HERE}
        onav.pack(demos, houses / "scenes", folder / "shards", **options)

    return once("short", make) / "shards"


@pytest.fixture(scope="session")
def novice(once, short):
    """A run with snapshots at steps 2 and 4, and a final policy at 5."""
    overrides = {"checkpoints.snapshot_every_steps": 2}
    return once(
        "novice",
        lambda out: onav.train("tiny-gru", short, out, overrides=overrides, steps=5, devices=1),
    )
