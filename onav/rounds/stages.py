"""What both commands do: they check their options, and then go through the stages that are left."""

import signal
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from onav.jobs.outputs import Output
from onav.rounds.run import Run, round_output
from onav.sim.jobs.job import identify_simulator
from onav.sim.jobs.runtime import Runtime
from onav.spec.effects import refuse_options_but
from onav.spec.recipe import Recipe, read_recipe
from onav.spec.rounds import ROUND_SECTIONS
from onav.spec.written import Written
from onav.support import signals
from onav.support.errors import OnavError, log
from onav.support.files import local_path
from onav.training.launch.placement import given_placement
from onav.training.request import RoundsCommand
from onav.training.run_folder import store_encoder_weights
from onav.training.train import require_counts, run_ranks


class Execution(NamedTuple):
    """Which stages this process does, and with what."""

    devices: int | None
    nodes: int | None
    only: Literal["train", "collect"] | None
    dry_run: bool
    runtime: Runtime

    def check(self) -> None:
        require_counts(devices=self.devices, nodes=self.nodes)
        if self.runtime.part != (0, 1) and self.only != "collect":
            raise OnavError("--part shares out a round's collection, so it needs --only collect.")
        may_collect = self.only != "train" and not self.dry_run
        if may_collect and given_placement(self.devices, self.nodes):
            raise OnavError(
                "With a process for each rank, use --only train, as slurm/dagger.sh does."
            )


def read_recipe_of(
    command: RoundsCommand,
    config: str | Path,
    overrides: Mapping[str, Any] | None,
    rounds: int | None,
) -> tuple[Recipe, Written]:
    """Read a recipe with --rounds in its place, and refuse the other command's options."""
    require_counts(rounds=rounds)
    recipe, written = read_recipe(config, overrides)
    if rounds:
        setting = f"{command}.rounds"
        written.refuse_other_option(setting, rounds, "--rounds")
        recipe, written = read_recipe(config, {**(overrides or {}), setting: rounds})
    others = set(ROUND_SECTIONS) - {command}
    refuse_options_but(written, Recipe.__struct_fields__, command, without=others)
    return recipe, written


def checked_folder(
    out: str | Path,
    command: RoundsCommand,
    rounds: int,
    episodes: str | Path,
    scenes: str | Path,
    further_inputs: Iterable[str | Path | None],
) -> Path:
    """Check every output folder before starting, and return the run's."""
    folder = Output(out, command, [episodes, scenes, *further_inputs]).folder
    for number in range(1, rounds + 1):
        round_output(folder, number, local_path(episodes), scenes)
    return folder


def carry_out(run: Run, execution: Execution) -> dict[str, Any]:
    """Do the stages that are left and asked for, and return the run's summary."""
    run.require_fresh_first_round()
    if execution.only != "train":
        run.require_collectable()
    if not execution.dry_run:
        if execution.only != "train":
            _check_finished_work(run, execution.runtime)
        _do_stages(run, execution)
    return run.summary()


def _check_finished_work(run: Run, runtime: Runtime) -> None:
    """Check the simulator and the finished rounds, and mend what is damaged."""
    identify_simulator(runtime, run.pool.protocol)
    if not run.stages_left():  # Training does this as it starts, but a finished run never trains.
        store_encoder_weights(run.setup)
    if run.request.allows_edits:
        return
    for number in run.collected_rounds():
        if number == run.first_round or run.player_of(number).exists():
            run.collect(number, runtime)


def _do_stages(run: Run, execution: Execution) -> None:
    only = execution.only
    stages = run.stages_left()
    if not stages:
        log.info(f"{run.folder} was already complete, so nothing is done again.")
    while stages:
        stage = stages[0]
        if only not in (None, stage.kind):
            log.info(f"The next stage is {stage}, so there is nothing to {only}.")
            return
        log.info(f"Round {stage.round} of {run.last_round}: {stage.kind}ing.")
        if stage.kind == "collect":
            run.collect(stage.round, execution.runtime)
        else:
            _train(run, stage.round, execution, is_followed=not only and len(stages) > 1)
        if only:
            return
        stages = run.stages_left()


def _train(run: Run, number: int, execution: Execution, is_followed: bool) -> None:
    """Train until a round's last step. With `is_followed`, another stage comes straight after."""
    with signals.noting_signals():
        run_ranks(run.request_of_round(number), execution.devices, execution.nodes)
        unheeded = list(signals.received)  # Training ignores a signal during its last step.
    if is_followed:
        for each in unheeded:
            signal.raise_signal(each)
    run.read_progress()
    torch.cuda.empty_cache()  # The workers that collect next need the memory.
