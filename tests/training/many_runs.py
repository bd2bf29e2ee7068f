"""Starting ranks takes seconds, so each set of real processes serves many runs."""

import json
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

import torch

from onav.training.launch.launcher import launch, reserved_port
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
    with ExitStack() as stack:
        ports = [stack.enter_context(reserved_port()) for _ in requests]
        launch(partial(_each, requests, ports), ranks)
