"""What the fork server imports, once for all the processes of `tests/forked.py`."""

import gc
from importlib import import_module

from onav.support.imports import importing_libraries, own_the_process

own_the_process()
gc.set_threshold(100_000)
with importing_libraries():
    for name in ("training.rank", "rounds.dagger", "evaluation.evaluate", "sim.builtin.simulator"):
        import_module(f"onav.{name}")
    for name in ("s3fs", "timm", "transformers.modeling_utils", "peft", "tests.forked"):
        import_module(name)
    import_module("numba").njit(lambda: 0)()  # Its first call in a process takes most of a second.
