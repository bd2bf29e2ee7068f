"""What a policy's options say before the policy is built."""

from collections.abc import Collection, Mapping

from onav.formats.inputs import Inputs
from onav.policies.base import BasePolicy
from onav.policies.heads.head import Head
from onav.policies.inputs.module import InputModule
from onav.policies.policy import Policy
from onav.policies.with_head import PolicyWithHead
from onav.spec.streams import GOAL_TEXT, Stream, goal_streams
from onav.support.components import Component, resolve, with_defaults


def makes_tokens(policy: Component) -> bool:
    """Return True for a `Policy`. Another class's options are its own, whatever their names."""
    cls, _ = resolve(policy, BasePolicy)
    return issubclass(cls, Policy)


def spelt_out(policy: Component) -> Component:
    """Add every default, also of its input modules and head, so that no later default alters it."""
    options = with_defaults(policy, BasePolicy)
    cls, _ = resolve(policy, BasePolicy)
    if not issubclass(cls, PolicyWithHead):
        return options
    if any(isinstance(each, dict) for each in options.get("inputs", ())):
        options["inputs"] = [
            each if isinstance(each, str) else with_defaults(each, InputModule, beside=["name"])
            for each in options["inputs"]
        ]
    if isinstance(options.get("action_head"), dict):
        options["action_head"] = with_defaults(options["action_head"], Head)
    return options


def as_stored(policy: Component, earlier: Component) -> Component:
    """Return a policy's options as a run stores them. `earlier` are those that it continues."""
    cls, _ = resolve(policy, BasePolicy)
    return cls.options_to_store(spelt_out(policy), earlier)


def components_of(policy: Component) -> list[Component]:
    """Return the policy, and the input modules and the head that it names by class path."""
    named = [policy.get("action_head")]
    if isinstance(policy.get("inputs"), list | tuple):
        named += policy["inputs"]
    return [policy, *(each for each in named if isinstance(each, dict) and "class_path" in each)]


def streams_read(policy: Component, on_offer: Collection[str]) -> set[str]:
    """Return the streams that a policy names. One that names none may read all `on_offer`."""
    cls, _ = resolve(policy, BasePolicy)
    named = cls.streams_named(spelt_out(policy))
    return set(on_offer) if named is None else named


def inputs_for(policy: Component, inputs: Inputs) -> Inputs:
    """Return the data's inputs, with the goal's name as text for a policy that reads raw text."""
    if makes_tokens(policy) or GOAL_TEXT not in streams_read(policy, ()):
        return inputs
    return inputs.with_goal_text()


def with_goal_streams(policy: Component, streams: Mapping[str, Stream]) -> Component:
    """Let the input `goal` stand for all that the data shows of goals. Text takes its place."""
    if not makes_tokens(policy):
        return policy
    inputs = list(with_defaults(policy, Policy).get("inputs", ()))
    named = Policy.streams_named({"inputs": inputs})
    missing = [name for name in goal_streams(streams) if name not in named]
    if "goal" not in inputs or not missing:
        return policy
    if any(streams[name].goal == "text" for name in missing):
        inputs.remove("goal")
    return policy | {"inputs": inputs + missing}
