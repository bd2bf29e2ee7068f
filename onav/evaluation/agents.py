"""The three kinds of agent that `--policy` can name, and what results record of each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from onav.acting.agent_actor import AgentActor
from onav.formats.evaluation import PolicyRecord
from onav.formats.policy import Training
from onav.formats.policy_names import shipped_policies
from onav.formats.run import find_policy
from onav.sim.actor import Actor
from onav.sim.experts.baselines import SCRIPTS, script_named
from onav.spec.acting_options import ActingOptions
from onav.support.errors import OnavError
from onav.support.fingerprints import fingerprint
from onav.support.imports import importing_libraries
from onav.tasks.split import Split

if TYPE_CHECKING:
    from onav.policies.saved import SavedPolicy

Kind = Literal["scripted", "class", "trained"]

_CLASS_PATH = re.compile(r"([A-Za-z_]\w*\.)+[A-Z]\w*")


@dataclass(frozen=True)
class Provenance:
    """What an evaluation records of its agent. Only a trained policy has more than a `record`."""

    record: PolicyRecord
    heuristics: ActingOptions | None = None
    training: Training | None = None
    folder: Path | None = None
    conditions: dict[str, str] = field(default_factory=dict)
    """The rest of what must be equal in policies that differ only in their seed."""
    unseen_goals: list[str] = field(default_factory=list)
    familiar_scenes: list[str] = field(default_factory=list)
    """The scenes of this evaluation that were in the training data."""
    chosen_on: int = 0
    """The number of these episodes that chose the policy among its run's snapshots."""


def kind_of(policy: object) -> Kind:
    """Return what `--policy` names. Only a text can name a scripted agent or a class."""
    if not isinstance(policy, str):
        return "trained"
    if policy in SCRIPTS:
        return "scripted"
    if _CLASS_PATH.fullmatch(policy) and not Path(policy).exists():
        return "class"
    return "trained"


def untrained_agent(
    name: str, options: Mapping[str, Any], split: Split
) -> tuple[Actor, Provenance]:
    """Return a scripted agent, or the one of a class with these options."""
    if name in SCRIPTS:
        actor: Actor = script_named(name, split.protocol)
        digest = fingerprint(name)
    else:
        actor = AgentActor(name, options, split.protocol, split.goal_table)
        digest = actor.identity
    return actor, Provenance(PolicyRecord(name=name, fingerprint=digest, family=digest))


def stored_policy(path: Path) -> "SavedPolicy":
    """Load a trained policy. Only then is torch imported, which other agents do not need."""
    if not find_policy(path).exists():
        raise OnavError(
            f"There is no policy at {path}. --policy takes a policy folder, a run, a checkpoint, "
            f"a class path, or one of: {', '.join([*shipped_policies(), *SCRIPTS])}."
        )
    with importing_libraries():
        from onav.policies.saved import load_policy

    return load_policy(path)
