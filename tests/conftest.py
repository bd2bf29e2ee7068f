import os

# Bit-for-bit comparisons between this process and its children need as many threads in each.
os.environ["OMP_NUM_THREADS"] = "1"
# Tests must not take a job that they happen to run in for their own.
for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "WANDB_"))]:
    del os.environ[name]

import functools  # noqa: E402
import gc  # noqa: E402
import multiprocessing.forkserver  # noqa: E402
import subprocess  # noqa: E402

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

import onav  # noqa: E402
from onav.cli.main import main  # noqa: E402
from onav.support.children import Child  # noqa: E402
from onav.support.files import locked  # noqa: E402
from tests.forked import ForkedChild, start_children_as  # noqa: E402
from tests.helpers import ALL_TASKS, HERE, ROOT, habitat_python  # noqa: E402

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


def pytest_configure(config):
    """The other tests compare bits with the CPU's, and start more ranks than there may be GPUs."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import lives until the end, so the garbage collector need never look at it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(100_000)
        gc.enable()


def pytest_runtest_setup(item):
    is_new = any(map(item.get_closest_marker, ("new_interpreters", "habitat", "gpu")))
    start_children_as(Child if is_new else ForkedChild)
    if item.get_closest_marker("habitat") and not has_habitat():
        pytest.skip("habitat-sim is absent: name its interpreter in ONAV_HABITAT_PYTHON")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device is in sight: these tests run apart, with -m gpu")


@pytest.fixture(scope="session", autouse=True)
def own_cache_and_fork_server(tmp_path_factory):
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:  # Now, before any test changes the environment.
        patch.chdir(ROOT)
        multiprocessing.forkserver.ensure_running()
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
