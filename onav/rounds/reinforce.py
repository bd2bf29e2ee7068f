"""`onav reinforce`: rounds in which the policy learns from the better of its own rollouts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from onav.acting.known_goals import blank_policy
from onav.acting.policy_actor import PolicyActor
from onav.acting.proposals import first_proposal, require_discrete_proposals
from onav.formats.hub import local_policy
from onav.ingest.recording import Rollouts, record_units
from onav.policies.base import BasePolicy
from onav.policies.building import pipeline_of
from onav.policies.saved import load_policy
from onav.rounds.episodes import EpisodePool
from onav.rounds.packing import packing_of_round
from onav.rounds.rollout_recipe import idle_on_rollouts, recipe_for_rollouts, scenes_held_out
from onav.rounds.run import Run
from onav.rounds.stages import Execution, carry_out, checked_folder, read_recipe_of
from onav.sim.following import Following
from onav.sim.jobs.runtime import Runtime
from onav.sim.rewards import Judge
from onav.spec.effects import refuse_idle
from onav.support.errors import OnavError
from onav.support.process_state import public_function
from onav.support.trust import honours_trust_code
from onav.tasks.split import Split
from onav.training.request import Request
from onav.training.train import strategy_named


@public_function
@honours_trust_code
def reinforce(
    config: str | Path,
    init: str | Path,
    episodes: str | Path,
    scenes: str | Path,
    out: str | Path,
    *,
    rounds: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    objects: str | Path | None = None,
    devices: int | None = None,
    nodes: int | None = None,
    strategy: str = "ddp",
    only: Literal["train", "collect"] | None = None,
    dry_run: bool = False,
    allow_edits: bool = False,
    trust_code: bool = False,
    runtime: Runtime = Runtime(),
) -> dict[str, Any]:
    """Improve a policy in rounds: it plays episodes several times, and learns what did better.

    It returns the `policy` folder once there is one, the tally of each of the `rounds` so far, and
    the `stages_left`. Signals act as they do on `train` and `record`.

    Args:
        config: The recipe that the policy was trained with: a shipped name or a file. Its
            `reinforce` settings say how to play and how long to learn.
        init: The policy to begin with.
        episodes: The training episodes to play: a Habitat split file or its folder.
        scenes: The folder that scene ids are relative to.
        out: The run's folder. The same call continues in it.
        rounds: The number of rounds, in place of the recipe's `reinforce.rounds`.
        overrides: Settings of the recipe, such as {"reinforce.reward": "success"}.
        objects: The folder of the models that Habitat-Web's episodes insert.
        devices: The number of ranks on each node. By default the GPUs in sight, or 1.
        nodes: The number of nodes, which is checked against what srun or torchrun started.
        strategy: How ranks share the model in training: `ddp` or `fsdp`.
        only: Do the next stage if it is of this kind, and no other. It is for chains of jobs.
        dry_run: Check the inputs and list the stages that are left, but do none.
        allow_edits: Go on although modules of yours have been edited. Finished rounds are kept.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
        runtime: The simulator and its workers.
    """
    execution = Execution(devices, nodes, only, dry_run, runtime)
    execution.check()
    recipe, written = read_recipe_of("reinforce", config, overrides, rounds)
    idle = list(idle_on_rollouts(recipe))
    refuse_idle(written, idle)
    settings = recipe.reinforce
    start = local_policy(init, trust_code)
    read = [objects, start, recipe.goal_vectors]
    folder = checked_folder(out, "reinforce", settings.rounds, episodes, scenes, read)

    held_out = scenes_held_out(recipe)
    protocols = load_policy(start).card.inputs.protocols
    pool = EpisodePool(
        episodes,
        scenes,
        objects,
        protocols,
        recipe,
        settings.episodes,
        lambda scene, _: scene in held_out,
    )
    request = Request(
        recipe_for_rollouts(recipe, pool.per_round),
        (),
        folder,
        init=start,
        timeout=runtime.timeout,
        written=written.without(*(each.setting for each in idle), "subset", "dagger"),
        allows_edits=allow_edits,
        strategy=strategy_named(strategy),
    )
    return carry_out(_ReinforceRun(request, pool), execution)


class _ReinforceRun(Run):
    command = "reinforce"
    first_round = 1

    def __init__(self, request: Request, pool: EpisodePool) -> None:
        self._settings = request.recipe.reinforce
        self._judge = Judge(self._settings.reward, pool.protocol)
        super().__init__(request, self._settings, pool)

    def epoch_size(self, number: int) -> int:
        return self._settings.epoch_size(self.pool.per_round)

    def decides_collection(self) -> dict[str, Any]:
        return {"reward": self._judge.identity}

    def of_first_recording(self) -> dict[str, Any]:
        return {
            "policy": self.setup.card.training.settings["init"],
            "acting.temperature": self._settings.temperature,
            "rollouts": self._settings.rollouts,
            "reward": self._judge.identity,
        }

    def require_collectable(self) -> None:
        self.pool.protocol.require_discrete_actions()
        policy = blank_policy(self.setup.card)
        pipeline = pipeline_of(self.setup.card, policy)
        owner = type(policy).__name__
        if policy.proposes_actions and not policy.noise_shape:
            raise OnavError(
                f"This {owner} always acts alike, so none of its rollouts could be better than "
                "another. Start from a policy that gives logits, or has a flow head."
            )
        require_discrete_proposals(policy, pipeline, "`onav reinforce`")
        if self._settings.learn_from == "advantage":
            logits = first_proposal(policy, pipeline, policy.acting_options({})).logits
            if logits is None or logits.shape[1] > 1 or policy.noise_shape:
                raise OnavError(
                    f"This {owner} gives no probability for each action from its own step. Set "
                    "reinforce.learn_from to best."
                )
            _require_action_logits(policy)
            self._refuse_unseen_collisions()
        self._player(1, self.pool.split)

    def collect(self, number: int, runtime: Runtime) -> None:
        rollouts = Rollouts(self._settings.rollouts, self._judge)
        output = self.output_of(number)
        split, units = self.pool.of_round(number, rollouts.times)
        actor = Following(self._player(number, split), split.protocol)

        initial = self.setup.initial
        assert initial is not None
        inputs = initial.card.inputs.under(split.protocol)
        recipe = self.setup.recipe
        packing = packing_of_round(
            recipe, inputs, initial.folder, split.goals, output.folder, keeps_failures=True
        )
        seed = self.seed_of(number)
        record_units(
            output, split, units, actor, seed, runtime, packing, is_sample=True, rollouts=rollouts
        )

    def _refuse_unseen_collisions(self) -> None:
        """Only the actions that got away from a wall would be there to take the blame."""
        if self._judge.identity.get("collisions") and self.setup.card.inputs.blocked_steps_removed:
            raise OnavError(
                f"{self.request.init} is never shown a blocked step, so it cannot learn from a "
                "weight for collisions. Leave that out of reinforce.reward."
            )

    def _player(self, number: int, split: Split) -> PolicyActor:
        temperature = self._settings.temperature
        # A policy without logits draws its own noise, and is refused any other temperature.
        asked = {"sample": None if temperature == 1 else True, "temperature": temperature}
        path = self.player_of(number)
        return PolicyActor(path, load_policy(path), split, self._settings.lanes, asked, insist=None)


def _require_action_logits(policy: BasePolicy) -> None:
    """Refuse a class that says how it acts, and leaves its logits to a class that does not know."""
    for cls in type(policy).__mro__:
        if "action_logits" in vars(cls):
            return
        if "choose_actions" in vars(cls):
            raise OnavError(
                f"{cls.__name__} defines choose_actions, so to learn from advantages it must "
                "define action_logits too. Or else set reinforce.learn_from to best."
            )
