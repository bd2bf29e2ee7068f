"""`onav dagger`: one training run, which stops for rounds of collection and goes on with more data.

Its stages are train 0, collect 1, train 1, collect 2 and so on. Each is an ordinary job that
continues when it is run again, and what is left to do is read from the run's folder.
"""

import math
import signal
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import torch

from onav.acting.acting_policy import ActingPolicy
from onav.acting.known_goals import KnownGoals
from onav.data.plan import PlanStart
from onav.encoders.perception import Perception
from onav.formats.hub import local_policy
from onav.formats.manifest import DEMONSTRATIONS_PER_SHARD
from onav.formats.run import final_step, snapshot_name
from onav.ingest.demonstrator import Demonstrator, LabelledPolicy
from onav.ingest.packer import Packer
from onav.ingest.recording import RENDERED, is_recorded, read_tally, record_units
from onav.ingest.rules import rules_as_begun
from onav.jobs.outputs import Output
from onav.policies.saved import load_policy
from onav.sim.jobs.job import identify_simulator
from onav.sim.jobs.runtime import Runtime
from onav.sim.jobs.units import cut_into_units, refuse_unused_objects, require_objects
from onav.spec.episode import file_stem
from onav.spec.goal_names import distinct_goals
from onav.spec.recipe import PackingRules, read_recipe
from onav.spec.streams import GOAL_TEXT
from onav.support import signals
from onav.support.errors import OnavError, log
from onav.support.files import local_path
from onav.support.fingerprints import fingerprint, stable_seed
from onav.support.process_state import restores_process_state
from onav.support.storage import places_of
from onav.support.trust import honours_trust_code
from onav.tasks.split import Listed, read_chosen, read_split, spread_episodes
from onav.training import checkpoints
from onav.training.launch.placement import given_placement
from onav.training.request import Request, Rounds
from onav.training.run_folder import store_encoder_weights
from onav.training.setup import Setup
from onav.training.train import require_counts, run_ranks


class Stage(NamedTuple):
    kind: Literal["train", "collect"]
    round: int

    def __str__(self) -> str:
        return f"{self.kind} {self.round}"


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
    devices: int | None = None,
    nodes: int | None = None,
    only: Literal["train", "collect"] | None = None,
    dry_run: bool = False,
    allow_edits: bool = False,
    insist: bool = False,
    trust_code: bool = False,
    runtime: Runtime = Runtime(),
) -> dict[str, Any]:
    """Train on demonstrations, and then in rounds on an expert's labels of the policy's episodes.

    Returns the `policy` folder once there is one, the tally of each of the `rounds` so far, and
    the `stages_left`. Signals act as they do on `train` and `record`.

    Args:
        config: The recipe: a shipped name or a file. Its `dagger` settings say how to collect, and
            its schedule's steps or epochs are those of each round.
        data: One or more packed datasets to begin with, or their URLs.
        episodes: The training episodes to collect in: a Habitat split file or its folder.
        scenes: The folder that scene ids are relative to.
        out: The run's folder. The same call continues in it.
        rounds: Of collection, in place of the recipe's `dagger.rounds`.
        overrides: Settings of the recipe, such as {"dagger.expert_probability": 0}.
        objects: The folder of the models that Habitat-Web's episodes insert.
        init: A policy whose weights to start from.
        devices: Ranks on each node. By default the GPUs in sight, or 1.
        nodes: It is checked against what srun or torchrun started.
        only: Do the next stage if it is of this kind, and no other. For chains of jobs.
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
    recipe, written = read_recipe(config, overrides)
    if rounds:
        written.refuse_other_option("dagger.rounds", rounds, "--rounds")
        recipe, written = read_recipe(config, {**(overrides or {}), "dagger.rounds": rounds})
    datasets = places_of(data)
    local = (each for each in datasets if isinstance(each, Path))
    start = None if init is None else local_policy(init)
    read = [*local, episodes, scenes, objects, start, recipe.goal_vectors]
    folder = Output(out, "dagger", read).folder
    request = Request(
        recipe,
        datasets,
        folder,
        init=start,
        timeout=runtime.timeout,
        written=written,
        allows_edits=allow_edits,
    )
    run = _Run(request, local_path(episodes), scenes, objects, runtime)
    if not insist:
        run.require_visible_goals()
    if dry_run:
        return run.summary()
    if only != "train":
        run.check_simulator()
        run.mend_weights()
        run.check_texts()
        if not allow_edits:
            run.check_finished_rounds()
    if not run.stages_left():
        log.info(f"{folder} was already complete, so nothing is done again.")
    while stages := run.stages_left():
        stage = stages[0]
        if only not in (None, stage.kind):
            log.info(f"The next stage is {stage}, so there is nothing to {only}.")
            break
        log.info(f"Round {stage.round} of {recipe.dagger.rounds}: {stage.kind}ing.")
        if stage.kind == "collect":
            run.collect(stage.round)
        else:
            run.train(stage.round, devices, nodes, is_followed=not only and len(stages) > 1)
        if only:
            break
    return run.summary()


class _Run:
    def __init__(
        self,
        request: Request,
        episodes: Path,
        scenes: str | Path,
        objects: str | Path | None,
        runtime: Runtime,
    ) -> None:
        """Checks the inputs, and that any checkpoint was made from them. Writes nothing."""
        self._episodes, self._scenes, self._objects = episodes, scenes, objects
        self._runtime, self._folder, recipe = runtime, request.out, request.recipe
        self._settings = settings = recipe.dagger
        self._rounds = range(1, settings.rounds + 1)
        for number in self._rounds:
            self._output(number)
        self._cloning = cloning = Setup(request)
        self._pool = spread_episodes(self._collectable(), recipe.seed)
        self._per_round = min(settings.episodes or len(self._pool), len(self._pool))
        self._starts = [PlanStart()]
        for size in (len(cloning.training) + n * self._per_round for n in (0, *self._rounds)):
            (step, epoch), steps = self._starts[-1], recipe.steps_for(size)
            epochs = math.ceil(steps / math.ceil(size / recipe.batch_size))
            self._starts.append(PlanStart(step + steps, epoch + epochs))
        self._last_steps = [start.step for start in self._starts[1:]]

        expert = Demonstrator(settings.expert, self._protocol)
        collection = msgspec.to_builtins(settings) | {
            "expert": expert.settings["scripted_demonstrator"],
            "episodes": self._per_round,
            "among": fingerprint(sorted(episode.identity for episode in self._pool)),
        }
        if recipe.schedule.decay == "none":  # Such a run can be given more.
            del collection["rounds"]
        goals = tuple(sorted({episode.goal_name for episode in self._pool}))
        rounds = Rounds(self._last_steps[-1], goals, collection)
        self._request = replace(request, rounds=rounds)
        self._card = Setup(self._request).card
        self._read_progress()
        if self._step > self._last_steps[-1]:
            raise OnavError(
                f"{self._folder} is already past round {settings.rounds}, whose policy is in "
                f"{snapshot_name(self._last_steps[-1])}. Raise --rounds, or choose another --out."
            )

    def require_visible_goals(self) -> None:
        """The rounds teach any new goal but one that `Routes` cannot see. A begun run goes on."""
        if self._step:
            return
        known = KnownGoals(self._card)
        goals = distinct_goals(sorted({episode.goal_name for episode in self._pool}))
        if unseen := [goal for goal in goals if not known.can_see(goal)]:
            raise OnavError(
                f"The policy could never learn some goals of {self._episodes}. Name other "
                "episodes, or pass --insist to collect for them all the same."
                + "".join(f"\n  {known.objection_to(goal)}" for goal in unseen)
            )

    def _read_progress(self) -> None:
        newest = checkpoints.find(self._request, self._card)
        self._step = newest.step if newest else 0
        self._is_stopped = bool(newest and newest.stopped_early) and self._has_policy()

    def _collectable(self) -> list[Listed]:
        """The episodes but for those that validation holds out, or the subset's filters do."""
        corpus, subset = self._cloning.corpus, self._cloning.recipe.subset
        split = read_split(self._episodes, protocols=corpus.inputs.protocols)
        split.require_goals()
        require_objects(split, self._objects)
        refuse_unused_objects(self._episodes, split, self._objects)
        self._protocol = split.protocol
        self._texts = split.texts
        units = cut_into_units(split, self._scenes, self._objects, len(split.episodes))
        self._scene_names = {unit.scene_id: unit.scene_name for unit in units}
        held = set(self._cloning.held_out)
        held_episodes = {(stored.entry.scene, stored.entry.episode_id) for stored in held}
        other_scenes = {each.entry.scene for each in corpus.demonstrations if each not in held}
        held_scenes = {scene for scene, _ in held_episodes} - other_scenes

        def is_collectable(episode: Listed) -> bool:
            name = self._scene_names[episode.scene_id]
            is_held = any(
                scene in held_scenes or (scene, episode.episode_id) in held_episodes
                for scene in (name, file_stem(episode.scene_id))
            )
            return not is_held and subset.has_scene(name) and subset.has_goal(episode.goal_name)

        if not (pool := list(filter(is_collectable, split.episodes))):
            raise OnavError(
                f"Validation and the subset's filters leave no episode of {self._episodes} to "
                "collect in. Name the training episodes."
            )
        return pool

    def _recording(self, number: int) -> Path:
        return self._folder / "rounds" / f"{number:02d}"

    def _output(self, number: int) -> Output:
        return Output(self._recording(number), "record", [self._episodes, self._scenes])

    def _snapshot(self, number: int) -> Path:
        return self._folder / snapshot_name(self._last_steps[number])

    def _has_policy(self) -> bool:
        return final_step(self._folder) == self._step

    def stages_left(self) -> list[Stage]:
        stages = []
        for number, last_step in enumerate(self._last_steps):
            if number and not is_recorded(self._recording(number)):
                stages.append(Stage("collect", number))
            is_last = number == self._settings.rounds
            is_exported = self._has_policy() if is_last else self._snapshot(number).exists()
            if self._step < last_step or (self._step == last_step and not is_exported):
                stages.append(Stage("train", number))
        return [] if self._is_stopped else stages

    def train(self, number: int, devices: int | None, nodes: int | None, is_followed: bool) -> None:
        assert self._request.rounds is not None
        datasets = tuple(self._recording(n) / RENDERED for n in self._rounds[:number])
        rounds = replace(self._request.rounds, datasets=datasets, start=self._starts[number])
        request = replace(self._request, steps=self._last_steps[number], rounds=rounds)
        with signals.noting_signals():
            run_ranks(request, devices, nodes)
            unheeded = list(signals.received)  # Training ignores a signal during its last step.
        for each in unheeded if is_followed else ():
            signal.raise_signal(each)
        self._read_progress()
        torch.cuda.empty_cache()  # For the workers that collect next.

    def check_simulator(self) -> None:
        """That it starts, before hours of training."""
        identify_simulator(self._runtime, self._protocol)

    def mend_weights(self) -> None:
        """Training does this as it starts, but a finished run never trains again."""
        if not self.stages_left():
            store_encoder_weights(self._cloning)

    def check_texts(self) -> None:
        """That the policy can read every goal whole, before hours of training."""
        for dataset in self._cloning.corpus.datasets:
            if GOAL_TEXT in dataset.manifest.inputs.encoders:
                with tempfile.TemporaryDirectory() as folder:
                    dataset.copy_encoder_weights(Path(folder))
                    reader = Perception.stored(
                        dataset.manifest.inputs, Path(folder), only=[GOAL_TEXT]
                    )
                return reader.require_readable(self._texts)

    def check_finished_rounds(self) -> None:
        """Collecting again refuses changed inputs, mends damage, and otherwise does nothing."""
        for number in self._rounds:
            if is_recorded(self._recording(number)) and self._snapshot(number - 1).exists():
                self.collect(number)

    def collect(self, number: int) -> None:
        settings, output, pool = self._settings, self._output(number), self._pool
        places = range((number - 1) * self._per_round, number * self._per_round)
        chosen = [pool[place % len(pool)] for place in places]
        split = read_chosen(self._episodes, chosen, None, [self._protocol])
        units = [
            replace(unit, scene_name=self._scene_names[unit.scene_id])
            for unit in cut_into_units(split, self._scenes, self._objects, DEMONSTRATIONS_PER_SHARD)
        ]
        snapshot, goals = self._snapshot(number - 1), {episode.goal_name for episode in chosen}
        saved = load_policy(snapshot)
        asked = {} if settings.greedy else {"sample": True, "temperature": settings.temperature}
        learner = ActingPolicy(
            snapshot,
            saved,
            self._protocol,
            goals,
            False,
            settings.lanes,
            goals_are_accepted=True,
            asked=asked,
        )
        labelled = LabelledPolicy(settings.expert, learner, settings.expert_probability_in(number))

        # A round is packed as --data was, whatever encoders the recipe names.
        corpus, recipe = self._cloning.corpus, self._cloning.recipe
        packed = (dataset.manifest.inputs for dataset in corpus.datasets)
        inputs = next((each for each in packed if each.protocol == self._protocol), corpus.inputs)
        rules = PackingRules(
            blocked_steps="drop" if inputs.blocked_steps_removed else "keep",
            inserted_objects="keep",
        )
        perception, out = Perception.stored(inputs, self._folder), output.folder / RENDERED
        recipe = msgspec.structs.replace(recipe, packing=rules)
        rules = rules_as_begun(rules, output.folder)
        packer = Packer(recipe, rules, perception, inputs, corpus.categories or split.goals, out)
        packing = (packer, partial(perception.save_weights, out))
        seed = stable_seed(recipe.seed, number)
        record_units(output, split, units, labelled, seed, self._runtime, packing, is_sample=True)

    def summary(self) -> dict[str, Any]:
        stages, recordings = self.stages_left(), map(self._recording, self._rounds)
        return {
            "policy": None if stages else self._folder / "policy",
            "rounds": [read_tally(folder) for folder in recordings if is_recorded(folder)],
            "stages_left": list(map(str, stages)),
        }
