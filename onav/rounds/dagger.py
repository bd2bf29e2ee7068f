"""`onav dagger`: rounds in which the policy acts and an expert labels."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from onav.acting.known_goals import KnownGoals, blank_policy
from onav.acting.options import acting_options
from onav.acting.policy_actor import PolicyActor
from onav.acting.proposals import require_discrete_proposals
from onav.encoders.perception import Perception
from onav.formats.hub import local_policy
from onav.ingest.demonstrators import Demonstrator
from onav.ingest.recording import record_units
from onav.policies.building import pipeline_of
from onav.policies.saved import load_policy
from onav.rounds.episodes import EpisodePool
from onav.rounds.packing import packing_of_round
from onav.rounds.run import Run
from onav.rounds.stages import Execution, carry_out, checked_folder, read_recipe_of
from onav.sim.experts.labelling import Labelled
from onav.sim.following import Following
from onav.sim.jobs.runtime import Runtime
from onav.spec.goal_names import distinct_goals
from onav.spec.streams import goal_streams
from onav.support.errors import OnavError
from onav.support.process_state import public_function
from onav.support.storage import places_of
from onav.support.trust import honours_trust_code
from onav.training.request import Request
from onav.training.setup import Setup
from onav.training.train import strategy_named


@public_function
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
        insist: Collect also for goals that `Routes` cannot see, and with an expert policy that
            was not trained for these episodes.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
        runtime: The simulator and its workers.
    """
    execution = Execution(devices, nodes, only, dry_run, runtime)
    execution.check()
    if init_parts and init is None:
        raise OnavError("--init_parts needs --init, which names the policy to take them from.")
    recipe, written = read_recipe_of("dagger", config, overrides, rounds)
    datasets = places_of(data)
    start = None if init is None else local_policy(init, trust_code)
    expert = Demonstrator(recipe.dagger.expert)
    local = [each for each in datasets if isinstance(each, Path)]
    read = [*local, objects, start, expert.policy, recipe.goal_vectors]
    request = Request(
        recipe,
        datasets,
        checked_folder(out, "dagger", recipe.dagger.rounds, episodes, scenes, read),
        init=start,
        timeout=runtime.timeout,
        written=written,
        takes_parts=init_parts,
        allows_edits=allow_edits,
        strategy=strategy_named(strategy),
    )

    cloning = Setup(request)
    protocols = cloning.corpus.inputs.protocols
    per_round = recipe.dagger.episodes
    pool = EpisodePool(episodes, scenes, objects, protocols, recipe, per_round, _held_out(cloning))
    return carry_out(_DaggerRun(cloning, pool, expert, insist), execution)


def _held_out(cloning: Setup) -> Callable[[str, str], bool]:
    """Return a test of whether validation holds an episode of a scene, or the whole scene."""
    held = set(cloning.held_out)
    episodes = {(each.entry.scene, each.entry.episode_id) for each in held}
    trained_in = {each.entry.scene for each in cloning.corpus.demonstrations if each not in held}
    scenes = {scene for scene, _ in episodes} - trained_in
    return lambda scene, episode_id: scene in scenes or (scene, episode_id) in episodes


class _DaggerRun(Run):
    """`cloning` is the set-up of the user's request, which knows nothing of rounds."""

    command = "dagger"
    first_round = 0

    def __init__(
        self, cloning: Setup, pool: EpisodePool, expert: Demonstrator, insist: bool
    ) -> None:
        self._cloning = cloning
        self._expert = expert
        self._insists = insist
        self._settings = cloning.recipe.dagger
        super().__init__(cloning.request, self._settings, pool)

    def epoch_size(self, number: int) -> int:
        return len(self._cloning.training) + number * self.pool.per_round

    def decides_collection(self) -> dict[str, Any]:
        return {"expert": self._expert.identity(self.pool.protocol)}

    def of_first_recording(self) -> dict[str, Any]:
        settings = self._settings
        name = "demonstrating_policy" if self._expert.policy else "scripted_demonstrator"
        expected = {
            name: self.decides_collection()["expert"],
            "expert_probability": settings.expert_probability_in(1),
            "takeover": settings.takeover,
        }
        if settings.greedy:
            return expected | {"acting.sample": False}
        return expected | {"acting.temperature": settings.temperature}

    def require_collectable(self) -> None:
        card = self.setup.card
        asked = self._sampling()
        if asked["sample"] or self.setup.policy.proposes_actions:
            policy = blank_policy(card)
            acting_options(card, policy, **asked)
            require_discrete_proposals(policy, pipeline_of(card, policy), "DAgger")
        if not (self._insists or self.step):
            self._require_goals_in_sight()
        self._require_readable_texts()
        self._expert.actor(self.pool.split, self._settings.lanes, self._insists)

    def collect(self, number: int, runtime: Runtime) -> None:
        settings = self._settings
        output = self.output_of(number)
        split, units = self.pool.of_round(number)
        path = self.player_of(number)
        learner = PolicyActor(
            path, load_policy(path), split, settings.lanes, self._sampling(), learns_goals=True
        )
        expert = self._expert.actor(split, settings.lanes, self._insists)
        chance = settings.expert_probability_in(number)
        actor = Labelled(Following(learner, split.protocol), expert, chance, settings.takeover)

        corpus = self._cloning.corpus
        packed = (dataset.manifest.inputs for dataset in corpus.datasets)
        inputs = next((each for each in packed if each.protocol == split.protocol), corpus.inputs)
        categories = corpus.categories or split.goals
        recipe = self._cloning.recipe
        packing = packing_of_round(recipe, inputs, self.folder, categories, output.folder)
        seed = self.seed_of(number)
        record_units(output, split, units, actor, seed, runtime, packing, is_sample=True)

    def _sampling(self) -> dict[str, Any]:
        """Return the policy's acting options. Only a temperature of the user's needs logits."""
        if self._settings.greedy:
            return {"sample": False}
        temperature = self._settings.temperature
        origins = self.request.written.under("dagger.temperature")
        # A run's own config.yaml spells out the default, which nobody chose.
        is_asked = any(each.is_option or (each.is_own and temperature != 1) for each in origins)
        if is_asked:
            return {"sample": True, "temperature": temperature}
        return {"sample": None, "temperature": temperature}  # It is sampled if it can be.

    def _require_goals_in_sight(self) -> None:
        known = KnownGoals(self.setup.card)
        unseen = [goal for goal in distinct_goals(self.pool.goals) if not known.can_see(goal)]
        if unseen:
            reasons = "".join(f"\n  {known.objection_to(goal)}" for goal in unseen)
            raise OnavError(
                f"The policy could never learn some goals of {self.pool.path}. Name other "
                f"episodes, or pass --insist to collect for them all the same.{reasons}"
            )

    def _require_readable_texts(self) -> None:
        """Refuse a goal's text that the policy, or the data's text encoder, cannot read whole."""
        self.setup.policy.check_texts(self.pool.texts)
        for dataset in self.setup.corpus.datasets:
            inputs = dataset.manifest.inputs
            encoded = inputs.encoders.keys() & goal_streams(inputs.streams, "text")
            if encoded:
                with tempfile.TemporaryDirectory() as folder:
                    dataset.copy_encoder_weights(Path(folder))
                    reader = Perception.stored(inputs, Path(folder), only=encoded)
                reader.require_readable(self.pool.texts)
                return
