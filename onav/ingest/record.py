"""`onav record`: an expert's demonstrations, or a policy's episodes with an expert's labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from onav.formats.hub import local_policy
from onav.formats.manifest import DEMONSTRATIONS_PER_SHARD
from onav.ingest.demonstrators import Demonstrator
from onav.ingest.recording import RENDERED, Packing, record_units
from onav.ingest.rules import protocol_asked_by, rules_as_begun, rules_with_objects
from onav.jobs.outputs import Output
from onav.sim.actor import Actor
from onav.sim.experts.baselines import DEMONSTRATORS
from onav.sim.experts.labelling import Labelled
from onav.sim.experts.noise import Noisy
from onav.sim.following import Following
from onav.sim.jobs.runtime import USUAL_LANES, Runtime
from onav.sim.jobs.units import cut_into_units, refuse_unused_objects, require_objects
from onav.spec.effects import (
    READ_BY_PACKING,
    Idle,
    idle_for_task,
    idle_in_packing,
    refuse_idle,
    refuse_options_but,
)
from onav.spec.protocol import Protocol, load_protocol, protocol_file
from onav.spec.recipe import Recipe, read_recipe
from onav.spec.written import Written
from onav.support.errors import OnavError
from onav.support.files import local_path
from onav.support.fingerprints import list_differences
from onav.support.limits import LANES
from onav.support.process_state import public_function
from onav.support.settings import find_config
from onav.support.trust import honours_trust_code
from onav.tasks.recognition import refuse_rules_of_houses
from onav.tasks.split import Split, read_split

_EPISODES_PER_UNIT = 256
_USUAL_NOISE = 0.15


@public_function
@honours_trust_code
def record(
    episodes: str | Path,
    scenes: str | Path,
    out: str | Path,
    *,
    demonstrator: str | Path = "frontier",
    demonstrator_options: Mapping[str, Any] | None = None,
    noise: float | None = None,
    policy: str | Path | None = None,
    expert_probability: float | None = None,
    takeover: int | None = None,
    greedy: bool = False,
    temperature: float | None = None,
    insist: bool = False,
    lanes: int | None = None,
    protocol: str | Path | None = None,
    seed: int = 0,
    limit: int | None = None,
    spread: bool = False,
    objects: str | Path | None = None,
    config: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    runtime: Runtime = Runtime(),
) -> dict[str, Any] | None:
    """Record a demonstration of each episode, or label what a policy does in it.

    It returns counts of what was recorded, or None while other parts are unfinished.

    Args:
        episodes: A Habitat split file, its folder, or one content file.
        scenes: The folder that scene ids are relative to.
        out: The folder to write. The same call continues in it.
        demonstrator: An expert's name, the class path of an `onav.Expert`, or a trained policy.
            `frontier` searches, or follows an instruction's route. `shortest-path` and
            `reference-path` know the way.
        demonstrator_options: Keyword arguments for that class, as {name: value}.
        noise: About this share of the actions is random, each labelled with what the demonstrator
            would have done. By default 0.15. There is none with a `policy`.
        policy: A policy folder, run or checkpoint that acts, while the demonstrator labels.
        expert_probability: The chance, at each step, that the demonstrator acts in its place.
            By default 0.
        takeover: The demonstrator also acts after so many steps in which the policy came to no new
            place, and in place of a wrong STOP. By default it never does.
        greedy: The policy takes its likeliest action. By default it samples, if it gives logits.
        temperature: The temperature of its sampling, by default 1. Below 1 is nearer to greedy.
        insist: Go on with a camera, body or goal that a policy was not trained for.
        lanes: The number of environments in each worker, with a policy. By default 8.
        protocol: The body, cameras and rules: a shipped name or a file. By default a policy's,
            the recipe's, or that of the episodes.
        seed: Each episode's randomness follows from it.
        limit: Record only so many episodes, from the first.
        spread: Take the `limit` from all the scenes instead. A larger sample holds a smaller one.
        objects: The folder of the models that Habitat-Web's episodes insert.
        config: A recipe, such as `frames`, whose dataset is written to OUT/rendered on the way.
        overrides: Settings of that recipe, such as {"frames.rgb.width": 224}.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
        runtime: The simulator and its workers.
    """
    learner = _Learner(policy, expert_probability, takeover, greedy, temperature, insist, lanes)
    _check_noise(noise, is_labelling=policy is not None)
    teacher = _demonstrator(demonstrator, demonstrator_options)
    learner.check(has_trained_demonstrator=teacher.policy is not None)
    recipe, written = _read_recipe(config, overrides)
    named = protocol
    if recipe and not protocol:
        named = protocol_asked_by(recipe, written)
    offered = None if named is None else [load_protocol(named)]
    trained_under = teacher.protocols() if policy is None else learner.load()
    is_policys_protocol = trained_under is not None and protocol is None
    if is_policys_protocol:
        offered = trained_under

    split = read_split(local_path(episodes), limit, None, offered, spread)
    split.protocol.require_discrete_actions()
    split.require_goals()
    if is_policys_protocol:
        refuse_rules_of_houses(split.protocol, split.benchmarks)
    expert = teacher.actor(split, lanes or USUAL_LANES, insist)
    if policy is None:
        actor: Actor = Noisy(expert, _USUAL_NOISE if noise is None else noise)
    else:
        actor = learner.labelled_by(expert, split)

    read = [*split.places, scenes, objects, learner.policy, teacher.policy, protocol_file(named)]
    if config:
        output = Output(out, "record", [*read, find_config("recipe", config)])
        most_episodes = DEMONSTRATIONS_PER_SHARD
    else:
        output = Output(out, "record", read, [RENDERED])
        most_episodes = _EPISODES_PER_UNIT
    require_objects(split, objects)
    refuse_unused_objects(local_path(episodes), split, objects)
    units = cut_into_units(split, scenes, objects, most_episodes)
    packing = _packing(recipe, written, split, output.folder) if recipe else None
    return record_units(output, split, units, actor, seed, runtime, packing)


@dataclass
class _Learner:
    """The options of `record` that are about a policy. Only with one is torch imported."""

    policy: str | Path | None
    expert_probability: float | None
    takeover: int | None
    greedy: bool
    temperature: float | None
    insist: bool
    lanes: int | None

    def check(self, has_trained_demonstrator: bool) -> None:
        has_no_lane = self.lanes is not None and self.lanes < 1
        if has_no_lane or not 0 <= (self.expert_probability or 0) <= 1:
            raise OnavError("--expert_probability is from 0 to 1, and --lanes is at least 1.")
        if self.takeover is not None and self.takeover < 1:
            raise OnavError("--takeover is a number of steps, and at least 1.")
        LANES.check(self.lanes or 0, "--lanes")
        for option, value in vars(self).items():
            is_read = has_trained_demonstrator and option in ("insist", "lanes")
            if self.policy is None and not is_read and value is not None and value is not False:
                raise OnavError(f"--{option} has no effect without --policy.")
        if self.greedy and self.temperature is not None:
            raise OnavError("--temperature has no effect with --greedy.")

    def load(self) -> list[Protocol]:
        """Load the policy, and return the protocols that it was trained under."""
        from onav.policies.saved import load_policy

        assert self.policy is not None
        self._path = local_policy(self.policy)
        self.policy = self._path
        self._saved = load_policy(self._path)
        return self._saved.card.inputs.protocols

    def labelled_by(self, expert: Actor, split: Split) -> Labelled:
        from onav.acting.policy_actor import PolicyActor

        sample = None  # It is sampled if it can be.
        if self.greedy or self.temperature is not None:
            sample = not self.greedy
        asked = {"sample": sample, "temperature": self.temperature}
        lanes = self.lanes or USUAL_LANES
        learner = PolicyActor(self._path, self._saved, split, lanes, asked, insist=self.insist)
        chance = self.expert_probability or 0.0
        return Labelled(Following(learner, split.protocol), expert, chance, self.takeover)


def _check_noise(noise: float | None, is_labelling: bool) -> None:
    if noise is not None and not 0 <= noise < 1:
        raise OnavError(f"--noise is a share of the actions, from 0 to below 1, not {noise}.")
    if noise and is_labelling:
        raise OnavError("--noise is for a demonstrator that acts alone, and not with --policy.")


def _demonstrator(name: str | Path, options: Mapping[str, Any] | None) -> Demonstrator:
    named = Demonstrator(name)
    if not options:
        return named
    if named.policy or name in DEMONSTRATORS:
        raise OnavError("--demonstrator_options applies only to an expert given by its class path.")
    return Demonstrator({**options, "class_path": name})


def _read_recipe(
    config: str | Path | None, overrides: Mapping[str, Any] | None
) -> tuple[Recipe | None, Written]:
    """Read any recipe, and refuse those of its settings that recording would ignore."""
    if not config:
        if overrides:
            setting = next(iter(overrides))
            raise OnavError(f"--{setting} is a setting of a recipe. Name one in --config.")
        return None, Written()
    recipe, written = read_recipe(config, overrides)
    refuse_options_but(written, READ_BY_PACKING, "record")
    of_files = [
        Idle(f"packing.{rule}", "on episodes that are packed as they are played", is_harmless=True)
        for rule in ("source", "replay", "unknown_actions")
    ]
    refuse_idle(written, [*idle_in_packing(recipe), *of_files])
    return recipe, written


def _packing(recipe: Recipe, written: Written, split: Split, out: Path) -> Packing:
    from onav.ingest.packer import Packer  # Recording alone needs no torch.
    from onav.ingest.template import packing_inputs

    protocol = split.protocol
    if protocol_asked_by(recipe, written):
        asked = load_protocol(recipe.protocol)
        changes = list_differences(asked, protocol, "in the recipe", "in this recording")
        if changes:
            raise OnavError(
                f"The recipe is for another protocol. Add --protocol {recipe.protocol}, or change "
                f"the recipe's.{changes}"
            )
    rules = rules_as_begun(recipe.packing, out)
    # Without --objects, episodes that have any have been refused.
    if any(episode.object_templates for episode in split.episodes):
        rules = rules_with_objects(rules, written)
    perception, inputs = packing_inputs(recipe, protocol, out=out)
    perception.require_readable(split.texts)
    refuse_idle(written, idle_for_task(inputs.streams))
    packer = Packer(recipe, rules, perception, inputs, split.goals, out / RENDERED)
    return packer, partial(perception.save_weights, packer.out)
