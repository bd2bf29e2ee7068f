"""The command, which checks its inputs and then does one stage after another."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from onav.dagger import checks
from onav.dagger.episodes import EpisodePool
from onav.dagger.run import Run, round_output
from onav.dagger.stages import collect_round, train_round
from onav.formats.hub import local_policy
from onav.jobs.outputs import Output
from onav.sim.jobs.runtime import Runtime
from onav.spec.recipe import read_recipe
from onav.support.errors import OnavError, log
from onav.support.files import local_path
from onav.support.process_state import restores_process_state
from onav.support.storage import places_of
from onav.support.trust import honours_trust_code
from onav.training.launch.placement import given_placement
from onav.training.request import Request
from onav.training.setup import Setup
from onav.training.train import require_counts, strategy_named


@restores_process_state
@honours_trust_code
def run_dagger(
    config: str | Path,
    data: str | Path | Sequence[str | Path],
    episodes: str | Path,
    scenes: str | Path,
    out: str | Path,
    *,
    rounds: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    objects: str | Path | None = None,
    init: str | Path | None = None,
    init_parts: bool = False,
    devices: int | None = None,
    nodes: int | None = None,
    strategy: str = "ddp",
    only: Literal["train", "collect"] | None = None,
    dry_run: bool = False,
    allow_edits: bool = False,
    insist: bool = False,
    trust_code: bool = False,
    runtime: Runtime = Runtime(),
) -> dict[str, Any]:
    """Train on demonstrations, and then in rounds on an expert's labels of the policy's episodes.

    It returns the `policy` folder once there is one, the tally of each of the `rounds` so far, and
    the `stages_left`. Signals act as they do on `train` and `record`.

    Args:
        config: The recipe: a shipped name or a file. Its `dagger` settings say how to collect, and
            its schedule's steps or epochs are those of each round.
        data: One or more packed datasets to begin with, or their URLs.
        episodes: The training episodes to collect in: a Habitat split file or its folder.
        scenes: The folder that scene ids are relative to.
        out: The run's folder. The same call continues in it.
        rounds: The number of rounds of collection, in place of the recipe's `dagger.rounds`.
        overrides: Settings of the recipe, such as {"dagger.expert_probability": 0}.
        objects: The folder of the models that Habitat-Web's episodes insert.
        init: A policy whose weights to start from.
        init_parts: Take only the parts of `init` that fit, so it may be another kind of policy.
        devices: The number of ranks on each node. By default the GPUs in sight, or 1.
        nodes: The number of nodes, which is checked against what srun or torchrun started.
        strategy: How ranks share the model in training: `ddp` or `fsdp`.
        only: Do the next stage if it is of this kind, and no other. It is for chains of jobs.
        dry_run: Check the inputs and list the stages that are left, but do none.
        allow_edits: Go on although modules of yours have been edited. Finished rounds are kept.
        insist: Collect also for goals that `Routes` cannot see.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
        runtime: The simulator and its workers.
    """
    require_counts(rounds=rounds, devices=devices, nodes=nodes)
    if runtime.part != (0, 1) and only != "collect":
        raise OnavError("--part shares out a round's collection, so it needs --only collect.")
    if only != "train" and not dry_run and given_placement(devices, nodes):
        raise OnavError("With a process for each rank, use --only train, as slurm/dagger.sh does.")
    if init_parts and init is None:
        raise OnavError("--init_parts needs --init, which names the policy to take them from.")
    recipe, written = read_recipe(config, overrides)
    if rounds:
        written.refuse_other_option("dagger.rounds", rounds, "--rounds")
        recipe, written = read_recipe(config, {**(overrides or {}), "dagger.rounds": rounds})

    # Check every output folder before starting.
    datasets = places_of(data)
    local = [each for each in datasets if isinstance(each, Path)]
    start = None if init is None else local_policy(init)
    read = [*local, episodes, scenes, objects, start, recipe.goal_vectors]
    folder = Output(out, "dagger", read).folder
    for number in range(1, recipe.dagger.rounds + 1):
        round_output(folder, number, local_path(episodes), scenes)

    request = Request(
        recipe,
        datasets,
        folder,
        init=start,
        timeout=runtime.timeout,
        written=written,
        takes_parts=init_parts,
        allows_edits=allow_edits,
        strategy=strategy_named(strategy),
    )
    cloning = Setup(request)
    run = Run(request, cloning, EpisodePool(local_path(episodes), scenes, objects, cloning))
    checks.require_learnable(run, insist)
    if not dry_run:
        if only != "train":
            checks.prepare_collection(run, runtime)
        _do_stages(run, runtime, only, devices, nodes)
    return run.summary()


def _do_stages(
    run: Run, runtime: Runtime, only: str | None, devices: int | None, nodes: int | None
) -> None:
    stages = run.stages_left()
    if not stages:
        log.info(f"{run.folder} was already complete, so nothing is done again.")
    while stages:
        stage = stages[0]
        if only not in (None, stage.kind):
            log.info(f"The next stage is {stage}, so there is nothing to {only}.")
            return
        log.info(f"Round {stage.round} of {run.settings.rounds}: {stage.kind}ing.")
        if stage.kind == "collect":
            collect_round(run, stage.round, runtime)
        else:
            is_followed = not only and len(stages) > 1
            train_round(run, stage.round, devices, nodes, is_followed)
        if only:
            return
        stages = run.stages_left()
