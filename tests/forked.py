"""Real processes that start at once, as forks of one that has imported the libraries.

A new interpreter takes seconds to import Lightning. Tests of starting, of signals during it, of
Slurm and of what a program imports use new interpreters.
"""

import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import weakref
from multiprocessing.connection import Connection, Pipe

import huggingface_hub
import numpy as np
import torch

from onav.cli.main import main as onav_main
from onav.jobs import children, pool
from onav.sweeps import local
from onav.training.launch import launcher

_parents_ends = weakref.WeakSet()
"""A child must not hold these pipes and sockets, or it would never see its parent go."""


def _begin(main, arguments, streams, variables):
    os.setsid()
    for end in _parents_ends:
        if not isinstance(end, socket.socket):
            end.close()
        elif end.fileno() >= 0:  # Its stream would keep it open.
            os.close(end.detach())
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
        _parents_ends.add(self._keeps_stdin_open)
        self._outputs = [tempfile.TemporaryFile("a+") for _ in range(2 * capture)]  # noqa: SIM115
        outputs = [each.fileno() for each in self._outputs] or [2, 2]
        streams = [stdin, *(Connection(os.dup(each)) for each in outputs)]
        variables = os.environ | variables
        # A forked command forks its own ranks, so that they are its children, as real ones are.
        method = "fork" if multiprocessing.parent_process() else "forkserver"
        self._process = multiprocessing.get_context(method).Process(
            target=_begin, args=(main, arguments, streams, variables)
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
        return self.output()

    def output(self):
        """Its stdout and stderr so far."""
        for each in self._outputs:
            each.seek(0)
        return [each.read() for each in self._outputs]

    def send_signal(self, number):
        self._process._popen._send_signal(number)  # Polling here could race with another thread's.

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def _serve(log_level, theirs):
    children._serve(log_level, theirs.detach())


class ForkedChild(children.Child):
    """A rank or a worker."""

    def _start(self, command, variables, sockets, leads_group):
        _parents_ends.add(self._socket)
        return Forked(_serve, int(command[-1]), *sockets, variables=variables, capture=False)


def start_children_as(kind):
    for module in (launcher, local, pool):
        module.Child = kind


def _onav(*arguments):
    start_children_as(ForkedChild)
    sys.argv[1:] = arguments
    return onav_main()


def fork_command(*arguments, **variables):
    """The onav command as a process of its own."""
    return Forked(_onav, *map(str, arguments), variables=variables)


def _refuse_the_hub(event, arguments):
    is_cached = event == "open" and huggingface_hub.constants.HF_HUB_CACHE in str(arguments[0])
    if is_cached or event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(f"The hub or its cache was asked: {event} {arguments}")


def _execute(program, offline):
    if offline:
        sys.addaudithook(_refuse_the_hub)
    exec(program, {})


def run_program(program, offline=False):
    """It must succeed. If `offline`, a connection or a look in the hub's cache ends it."""
    process = Forked(_execute, program, offline, variables={})
    out, err = process.communicate(timeout=900)
    assert process.returncode == 0, err
    return out


def run_offline_command(*arguments):
    program = f"from onav.cli.main import main; assert main({list(map(str, arguments))!r}) == 0"
    return run_program(program, offline=True)
