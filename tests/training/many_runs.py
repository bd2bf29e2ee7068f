"""Starting ranks takes seconds, so each set of real processes serves many runs."""

import json
import socket
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

from onav.training.launch.launcher import launch
from onav.training.rank import run_rank


def _each(requests, ports, placement):
    for request, port in zip(requests, ports, strict=True):
        counting = request.out.name == "counted"
        with torch.profiler.profile(record_shapes=True) if counting else nullcontext() as profile:
            run_rank(request, replace(placement, port=port))
        if counting and placement.rank == 0:
            reduced = [
                e.input_shapes[0] for e in profile.events() if e.name.endswith(":all_reduce")
            ]
            (request.out / "reduced.json").write_text(json.dumps(reduced))


def run_on_ranks(requests, ranks):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in requests]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    launch(partial(_each, requests, ports), ranks)
