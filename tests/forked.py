"""Real processes that start at once, as forks of one that has imported the libraries.

A new interpreter takes seconds to import Lightning. Tests of starting, of signals during it, of
Slurm and of what libraries read from the environment as they are imported use new interpreters.
"""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe

import numpy as np
import torch

from onav.cli.main import main as onav_main
from onav.support import children
from onav.support.errors import log

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["onav.training.rank", "timm"])


def _begin(main, arguments, streams, variables):
    gc.freeze()
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
        stream.close()
    os.environ.clear()
    os.environ.update(variables)
    np.random.seed(), torch.seed()  # Or forks would agree where an unseeded draw should differ.
    sys.exit(main(*arguments))


class Forked:
    """`main(*arguments)` in a process, with as much of Popen's interface as is used."""

    def __init__(self, main, *arguments, variables, capture=True):
        stdin, self._keeps_stdin_open = Pipe(duplex=False)
        self._outputs = [tempfile.TemporaryFile("w+") for _ in range(2 * capture)]  # noqa: SIM115
        outputs = [each.fileno() for each in self._outputs] or [2, 2]
        streams = [stdin, *(Connection(os.dup(each)) for each in outputs)]
        variables = os.environ | variables
        self._process = SERVER.Process(
            target=_begin, args=(main, arguments, streams, variables), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid
        for stream in streams:
            stream.close()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.pid, timeout)
        return self.returncode

    def communicate(self, timeout=None):
        self._keeps_stdin_open.close()
        self.wait(timeout)
        for each in self._outputs:
            each.seek(0)
        return [each.read() for each in self._outputs]

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _serve(connection):
    children._serve(os.dup(connection.fileno()))


class ForkedChild(children.Child):
    """A rank or a worker."""

    def __init__(self, main, variables):
        self.connection, theirs = Pipe()
        self.process = Forked(_serve, theirs, variables=dict(variables), capture=False)
        theirs.close()
        self.connection.send(log.getEffectiveLevel())
        self.connection.send(main)


def _onav(*arguments):
    sys.argv[1:] = arguments
    return onav_main()


def fork_command(*arguments, **variables):
    """The onav command as a process of its own."""
    return Forked(_onav, *map(str, arguments), variables=variables)
