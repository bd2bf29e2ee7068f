"""Who demonstrates or labels: one of onav's scripts, a class of the user's, or a trained policy."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onav.formats.hub import local_policy
from onav.formats.policy_names import refuse_ambiguous_policy, shipped_policies
from onav.sim.actor import Actor
from onav.sim.experts.baselines import DEMONSTRATORS, expert_named
from onav.sim.following import Following
from onav.spec.protocol import Protocol
from onav.support.components import Component
from onav.support.errors import OnavError, did_you_mean
from onav.support.trust import is_trusting
from onav.tasks.split import Split

if TYPE_CHECKING:
    from onav.policies.saved import SavedPolicy


class Demonstrator:
    """What a name stands for. Only with a policy is torch imported.

    Attributes:
        policy: The path of the trained policy that is named, if it is one.
    """

    def __init__(self, named: str | Path | Component) -> None:
        self.policy: Path | None = None
        if isinstance(named, Path) or (isinstance(named, str) and _names_a_policy(named)):
            self.policy = local_policy(named, is_trusting())
        elif isinstance(named, str) and "." not in named and named not in DEMONSTRATORS:
            hint = did_you_mean(named, [*DEMONSTRATORS, *shipped_policies()])
            raise OnavError(f"There is no demonstrator {named}. {hint}")
        else:
            self._expert = named

    @cached_property
    def _saved(self) -> "SavedPolicy":
        from onav.policies.saved import load_policy

        assert self.policy is not None
        return load_policy(self.policy)

    def protocols(self) -> list[Protocol] | None:
        """Return the protocols that a policy was trained under."""
        if self.policy is None:
            return None
        return self._saved.card.inputs.protocols

    def identity(self, protocol: Protocol) -> Any:
        """Return a script's name, a class with its options, or a policy's fingerprint."""
        if self.policy is None:
            return expert_named(self._expert, protocol).identity
        return self._saved.fingerprint

    def actor(self, split: Split, lanes: int, insist: bool) -> Actor:
        """Return its actor for these episodes. A policy takes its likeliest actions."""
        if self.policy is None:
            return expert_named(self._expert, split.protocol)
        from onav.acting.policy_actor import PolicyActor

        greedily = {"sample": False}
        trained = PolicyActor(self.policy, self._saved, split, lanes, greedily, insist=insist)
        return Following(trained, split.protocol)


def _names_a_policy(name: str) -> bool:
    refuse_ambiguous_policy(name, DEMONSTRATORS)
    if name in DEMONSTRATORS:
        return False
    return name in shipped_policies() or "/" in name or Path(name).exists()
