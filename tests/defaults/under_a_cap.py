"""Commands in a process of their own, which the kernel holds to some memory and CPU time."""

import resource

import psutil

from onav.cli.main import main
from tests.forked import Forked

_FURTHER_BYTES = 1 << 30
_CPU_SECONDS = 30


def _capped(*arguments):
    most = psutil.Process().memory_info().vms + _FURTHER_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    return main(arguments)


def refusal_under_a_cap(*arguments):
    """Return what a command says as it refuses. Running into either cap fails the test."""
    process = Forked(_capped, *map(str, arguments), variables={})
    _, said = process.communicate(timeout=900)
    assert process.returncode == 1 and "error: " in said and "Traceback" not in said, said
    return said
