"""`onav record`: an expert's demonstrations, or a policy's episodes with an expert's labels."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from onav.data.manifest import DEMONSTRATIONS_PER_SHARD
from onav.inference.hub import local_policy
from onav.ingest.demonstrator import Demonstrator, LabelledPolicy
from onav.ingest.recording import RENDERED, Packing, record_units
from onav.sim.experts.baselines import DEMONSTRATORS
from onav.sim.jobs.runtime import Runtime
from onav.sim.jobs.units import (
    cut_into_units,
    require_objects,
)
from onav.spec.episode import refuse_lookalike_goals
from onav.spec.protocol import SMALL_CAMERA_PROTOCOL, load_protocol, protocol_file
from onav.spec.recipe import load_recipe
from onav.support.errors import OnavError
from onav.support.files import local_path
from onav.support.outputs import Output
from onav.support.process_state import restores_process_state
from onav.support.settings import find_config
from onav.support.trust import honours_trust_code
from onav.tasks.split import Split, read_split

_EPISODES_PER_UNIT = 256
_USUAL_NOISE = 0.15


@restores_process_state
@honours_trust_code
def record(
    episodes: str | Path,
    scenes: str | Path,
    out: str | Path,
    *,
    demonstrator: str = "frontier",
    demonstrator_options: Mapping[str, Any] | None = None,
    noise: float = _USUAL_NOISE,
    policy: str | Path | None = None,
    expert_probability: float = 0.0,
    greedy: bool = False,
    temperature: float = 1.0,
    insist: bool = False,
    lanes: int = 8,
    protocol: str | Path = SMALL_CAMERA_PROTOCOL,
    seed: int = 0,
    limit: int | None = None,
    spread: bool = False,
    objects: str | Path | None = None,
    config: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    runtime: Runtime = Runtime(),
) -> dict[str, Any] | None:
    """Record a scripted demonstration of each episode, or label what a policy does in it.

    Returns counts of what was recorded, or None while other parts are unfinished.

    Args:
        episodes: A Habitat split file, its folder, or one content file.
        scenes: The folder that scene ids are relative to.
        out: The folder to write. The same call continues in it.
        demonstrator: `frontier` searches, or follows an instruction's route. `shortest-path` and
            `reference-path` know the way. Or the class path of an `onav.Expert`.
        demonstrator_options: Keyword arguments for that class, as {name: value}.
        noise: About this share of the actions is random, each labelled with what the demonstrator
            would have done. There is none with a `policy`.
        policy: A policy folder, run or checkpoint that acts, while the demonstrator labels.
        expert_probability: The chance, at each step, that the demonstrator acts in its place.
        greedy: The policy takes its likeliest action. By default it samples.
        temperature: Of its sampling. Below 1 is nearer to greedy.
        insist: Go on with a camera, body or goal that the policy was not trained for.
        lanes: The number of environments in each worker, with a policy.
        protocol: The body, cameras and rules: a shipped name or a file. The default gives way to
            the policy's, or to that of the episodes' task.
        seed: Each episode's randomness follows from it.
        limit: Only so many episodes, from the first.
        spread: Take the `limit` from all the scenes instead. A larger sample holds a smaller one.
        objects: The folder of the models that Habitat-Web's episodes insert.
        config: A recipe, such as `frames`, whose dataset is written to OUT/rendered on the way.
        overrides: Settings of that recipe, such as {"frames.rgb.width": 224}.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
        runtime: The simulator and its workers.
    """
    if not 0 <= noise < 1:
        raise OnavError(f"--noise is a share of the actions, from 0 to below 1, not {noise}.")
    if not 0 <= expert_probability <= 1 or lanes < 1:
        raise OnavError("--expert_probability is from 0 to 1, and --lanes is at least 1.")
    if policy is None and (expert_probability or greedy or temperature != 1 or insist):
        raise OnavError("--expert_probability, --greedy, --temperature and --insist need --policy.")
    if policy is not None and noise not in (0, _USUAL_NOISE):
        raise OnavError("--noise is for a demonstrator that acts alone, and not with --policy.")
    if demonstrator_options and demonstrator in DEMONSTRATORS:
        raise OnavError("--demonstrator_options applies only to an expert given by its class path.")
    if overrides and not config:
        raise OnavError(
            f"--{next(iter(overrides))} is a setting of a recipe. Name one in --config."
        )
    saved, offered = None, [load_protocol(protocol)]
    if policy is not None:
        from onav.inference.acting_policy import ActingPolicy  # An expert alone needs no torch.
        from onav.inference.folder import load_policy

        saved = load_policy(policy := local_policy(policy))
        offered = saved.card.inputs.protocols if protocol == SMALL_CAMERA_PROTOCOL else offered
    split = read_split(local_path(episodes), limit, None, offered, spread)
    split.require_goals()
    expert: str | Mapping[str, Any] = demonstrator
    if demonstrator_options:
        expert = {**demonstrator_options, "class_path": demonstrator}
    if policy is None or saved is None:
        acting = Demonstrator(expert, split.protocol, noise)
    else:
        goals = {episode.goal_name for episode in split.episodes}
        learner = ActingPolicy(Path(policy), saved, split.protocol, goals, insist, lanes)
        learner.choose(sample=not greedy, temperature=temperature)
        acting = LabelledPolicy(expert, learner, expert_probability)
    configs = [protocol_file(protocol), config and find_config("recipe", config)]
    read, unused = [*split.places, scenes, objects, policy, *configs], [] if config else [RENDERED]
    output = Output(out, "record", read, unused)
    require_objects(split, objects)
    units = cut_into_units(
        split, scenes, objects, DEMONSTRATIONS_PER_SHARD if config else _EPISODES_PER_UNIT
    )
    packing = _packing(config, overrides, split, output.folder) if config else None
    return record_units(output, split, units, acting, seed, runtime, packing)


def _packing(
    config: str | Path,
    overrides: Mapping[str, Any] | None,
    split: Split,
    out: Path,
) -> Packing:
    from onav.ingest.packer import Packer  # Recording alone needs no torch.
    from onav.ingest.template import packing_inputs

    recipe, protocol = load_recipe(config, overrides), split.protocol
    if recipe.protocol != SMALL_CAMERA_PROTOCOL and load_protocol(recipe.protocol) != protocol:
        raise OnavError(f"The recipe is for another protocol. Add --protocol {recipe.protocol}.")
    refuse_lookalike_goals((episode.category for episode in split.episodes), "The episodes")
    # Without --objects, episodes that have any have been refused.
    has_objects = any(episode.object_templates for episode in split.episodes)
    rules = msgspec.structs.replace(
        recipe.packing, **{"inserted_objects": "keep"} if has_objects else {}
    )
    perception, inputs = packing_inputs(recipe, protocol)
    packer = Packer(recipe, rules, perception, inputs, split.goals, out / RENDERED)
    return packer, partial(perception.save_weights, packer.out)
