"""The two kinds of stage: training on all the data so far, and collecting more."""

import signal
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from onav.acting.policy_actor import PolicyActor
from onav.dagger.run import Run, round_output
from onav.encoders.perception import Perception
from onav.ingest.packer import Packer
from onav.ingest.recording import RENDERED, Packing, record_units
from onav.ingest.rules import rules_as_begun
from onav.policies.saved import load_policy
from onav.sim.experts.baselines import expert_named
from onav.sim.experts.labelling import Labelled
from onav.sim.following import Following
from onav.sim.jobs.runtime import Runtime
from onav.spec.recipe import PackingRules
from onav.support import signals
from onav.support.fingerprints import stable_seed
from onav.tasks.split import Split
from onav.training.train import run_ranks


def train_round(
    run: Run, number: int, devices: int | None, nodes: int | None, is_followed: bool
) -> None:
    """Train until a round's last step. With `is_followed`, another stage comes straight after."""
    with signals.noting_signals():
        run_ranks(run.request_of_round(number), devices, nodes)
        unheeded = list(signals.received)  # Training ignores a signal during its last step.
    if is_followed:
        for each in unheeded:
            signal.raise_signal(each)
    run.read_progress()
    torch.cuda.empty_cache()  # The workers that collect next need the memory.


def collect_round(run: Run, number: int, runtime: Runtime) -> None:
    """Let the policy of the round before play this round's episodes, with the expert's labels."""
    settings = run.settings
    output = round_output(run.folder, number, run.pool.path, run.pool.scenes)
    split, units = run.pool.of_round(number)
    snapshot = run.snapshot(number - 1)
    saved = load_policy(snapshot)
    learner = PolicyActor(snapshot, saved, split, settings.lanes, sampling(run), learns_goals=True)
    expert = expert_named(settings.expert, split.protocol)
    actor = Labelled(
        Following(learner, split.protocol), expert, settings.expert_probability_in(number)
    )
    packing = _packing(run, split, output.folder)
    seed = stable_seed(run.cloning.recipe.seed, number)
    record_units(output, split, units, actor, seed, runtime, packing, is_sample=True)


def sampling(run: Run) -> dict[str, Any]:
    """Return the acting options of collection. Only a temperature of the user's needs logits."""
    if run.settings.greedy:
        return {"sample": False}
    temperature = run.settings.temperature
    origins = run.request.written.under("dagger.temperature")
    # A run's own config.yaml spells out the default, which nobody chose.
    is_asked = any(each.is_option or (each.is_own and temperature != 1) for each in origins)
    if is_asked:
        return {"sample": True, "temperature": temperature}
    return {"sample": None, "temperature": temperature}  # It is sampled if it can be.


def _packing(run: Run, split: Split, recording: Path) -> Packing:
    """Pack a round as --data was packed, whatever encoders the recipe names."""
    corpus = run.cloning.corpus
    packed = (dataset.manifest.inputs for dataset in corpus.datasets)
    inputs = next((each for each in packed if each.protocol == split.protocol), corpus.inputs)
    rules = PackingRules(
        blocked_steps="drop" if inputs.blocked_steps_removed else "keep",
        inserted_objects="keep",
    )
    recipe = msgspec.structs.replace(run.cloning.recipe, packing=rules)
    rules = rules_as_begun(rules, recording)
    perception = Perception.stored(inputs, run.folder)
    out = recording / RENDERED
    packer = Packer(recipe, rules, perception, inputs, corpus.categories or split.goals, out)
    return packer, partial(perception.save_weights, out)
