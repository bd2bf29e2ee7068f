"""What every test may use. `conftest.py` loads it where tests run."""

import functools
import multiprocessing
import os
import subprocess

import pytest
import torch
from hypothesis import HealthCheck, settings

import onav
from onav.cli.main import main
from onav.jobs.children import Child
from onav.support.files import locked
from tests.forked import ForkedChild, start_children_as
from tests.helpers import ALL_TASKS, HERE, habitat_python
from tests.vlm.models import FAMILIES, save_model

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@functools.cache
def has_habitat():
    probe = [habitat_python(), "-c", "import habitat_sim"]
    return subprocess.run(probe, capture_output=True).returncode == 0


def pytest_runtest_setup(item):
    is_new = any(map(item.get_closest_marker, ("new_interpreters", "habitat", "gpu")))
    start_children_as(Child if is_new else ForkedChild)
    if item.get_closest_marker("habitat") and not has_habitat():
        pytest.skip("habitat-sim is absent: name its interpreter in ONAV_HABITAT_PYTHON")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device is in sight: these tests run apart, with -m gpu")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """But for downloaded models and matplotlib's list of fonts, which are slow to get again."""
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ.setdefault("MPLCONFIGDIR", os.path.expanduser("~/.cache/matplotlib"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    yield
    for process in multiprocessing.active_children():  # What a failed test left running.
        process.kill()


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Builds a folder once for all of pytest's worker processes. Tests must not change it."""
    base = tmp_path_factory.getbasetemp()
    root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def build(name, make):
        with locked(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                make(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return build


@pytest.fixture(scope="session")
def houses(once):
    return once("houses", lambda out: onav.make_houses(out, train=6, val=3, episodes_per_house=6))


@pytest.fixture(scope="session")
def houses_for(once):
    """A task's houses, with demonstrations under demos/."""

    def make(task, out):
        onav.make_houses(out, train=2, val=1, episodes_per_house=6, task=task)
        onav.record(out / "train", out / "scenes", out / "demos", runtime=HERE)

    return lambda task: once(f"houses for {task}", lambda out: make(task, out))


@pytest.fixture(scope="session")
def demos(once, houses):
    return once(
        "demos", lambda out: onav.record(houses / "train", houses / "scenes", out, runtime=HERE)
    )


@pytest.fixture(scope="session")
def packed(once, houses, demos):
    small = {"width": 16, "height": 12}
    overrides = {
        **ALL_TASKS,
        "auxiliary.segmentation": 1,
        "packing.blocked_steps": "drop",
        "encoders": {"rgb": small, "depth": small},
    }
    return once(
        "packed",
        lambda out: onav.pack(demos, houses / "scenes", out, overrides=overrides, runtime=HERE),
    )


@pytest.fixture(scope="session")
def frames(once, houses, demos):
    options = {"config": "frames", "limit": 8, "runtime": HERE}
    return once("frames", lambda out: onav.pack(demos, houses / "scenes", out, **options))


@pytest.fixture(scope="session")
def models(once):
    """A folder that holds a small vision-language model of each family."""
    return once("vlms", lambda root: [save_model(root / family, family) for family in FAMILIES])


@pytest.fixture(scope="session")
def run(once, packed):
    overrides = {"validation": {"scenes": 1, "every_steps": 20}}
    return once(
        "run",
        lambda out: onav.train("tiny-transformer", packed, out, overrides=overrides, devices=1),
    )


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Returns its status, stdout and stderr."""

    def call(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return call
