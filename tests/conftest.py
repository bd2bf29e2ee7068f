"""Sets up pytest's processes. It imports no torch, since all workers wait for the first process."""

import gc
import multiprocessing.forkserver
import os

import pytest

# Bit-for-bit comparisons between this process and its children need as many threads in each.
os.environ["OMP_NUM_THREADS"] = "1"
# Tests must not take a job that they happen to run in for their own.
for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "WANDB_"))]:
    del os.environ[name]

FORK_SERVER = multiprocessing.forkserver._forkserver


def pytest_configure(config):
    # The other tests compare bits with the CPU's, and start more ranks than there may be GPUs.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if hasattr(config, "workerinput"):  # All workers use the first process's fork server.
        vars(FORK_SERVER).update(config.workerinput["fork_server"], ensure_running=lambda: None)
        FORK_SERVER._forkserver_alive_fd = os.open(os.devnull, os.O_WRONLY)
        return
    multiprocessing.set_forkserver_preload(["tests.preloaded"])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(config.rootpath)
        FORK_SERVER.ensure_running()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    known = vars(FORK_SERVER).items()
    node.workerinput["fork_server"] = {k: v for k, v in known if k.endswith(("address", "authkey"))}


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """What the tests import lives until the end, so the garbage collector need never look at it."""
    gc.disable()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.dont_write_bytecode", False)  # Rewriting assertions takes seconds.
            plugins = session.config.pluginmanager
            if not plugins.has_plugin("dsession"):  # With it, a process only hands tests out.
                plugins.import_plugin("tests.fixtures")
            return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(100_000)
        gc.enable()
