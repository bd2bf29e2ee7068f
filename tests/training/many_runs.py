"""Starting ranks takes seconds, so each set of real processes serves many runs."""

import socket
from dataclasses import replace
from functools import partial

from onav.training.launcher import launch
from onav.training.rank import run_rank


def _each(requests, ports, placement):
    for request, port in zip(requests, ports, strict=True):
        run_rank(request, replace(placement, port=port))


def run_on_ranks(requests, ranks):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in requests]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    launch(partial(_each, requests, ports), ranks)
