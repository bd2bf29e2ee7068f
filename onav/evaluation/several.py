"""`onav eval --policy A B ...`: an evaluation for each, in one folder."""

import inspect
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from onav.acting.agent_actor import agent_class
from onav.evaluation.agents import kind_of, stored_policy
from onav.evaluation.evaluate import evaluate
from onav.evaluation.options import check_options, options_for
from onav.formats.hub import local_policy
from onav.formats.policy_names import refuse_ambiguous_policy
from onav.formats.run import run_of
from onav.jobs.outputs import Output
from onav.sim.experts.baselines import SCRIPTS
from onav.sim.jobs.job import EpisodesCrashed
from onav.support.errors import OnavError, did_you_mean, log
from onav.support.files import is_on_hub
from onav.support.trust import honours_trust_code


@honours_trust_code
def evaluate_several(
    policies: Sequence[str], out: str | Path, **options: Any
) -> dict[Path, dict[str, Any] | None]:
    """Return what `evaluate` does for each, by its folder. Each gets the options that it takes."""
    for policy in policies:
        refuse_ambiguous_policy(policy, SCRIPTS)
    check_options(options, *map(kind_of, policies))
    local = [name for name in policies if kind_of(name) == "trained" and not is_on_hub(name)]
    paths = {name: Path(os.path.abspath(name)) for name in local}
    names = _folder_names(policies, paths)

    # Check every output folder, policy and option before starting.
    folder = Output(out, "eval of several policies", paths.values()).folder
    for name in names:
        Output(folder / name, "eval", paths.values())
    runs = Counter(run_of(stored_policy(Path(name)).folder.resolve()) for name in paths)
    shares = _share_agent_options(policies, options)

    summaries = {}
    crashes = []
    for policy, name, share in zip(policies, names, shares, strict=True):
        own = options_for(kind_of(policy), options)
        own["agent_options"] = share or None
        try:
            summaries[folder / name] = evaluate(policy, out=folder / name, **own)
        except EpisodesCrashed as error:
            crashes.append(str(error))
    if crashes:
        raise EpisodesCrashed("\n  ".join(crashes))
    for run, count in runs.items():
        if count > 1:
            log.warning(
                f"{count} of these policies are from {run}. If you choose one by these scores, "
                "report its score on other episodes."
            )
    return summaries


def _folder_names(policies: Sequence[str], paths: Mapping[str, Path]) -> list[str]:
    """Name each local policy by its path below the folder that holds them all."""
    root = os.path.commonpath([path.parent for path in paths.values()] or [Path()])
    names = []
    for policy in policies:
        name = policy
        if policy in paths:
            name = paths[policy].relative_to(root).as_posix()
        name = name.removeprefix("hf:").strip("/").replace("/", "-")
        if name in names:
            raise OnavError(f"--policy names {name} twice.")
        names.append(name)
    return names


def _share_agent_options(
    policies: Sequence[str], options: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Return those of `agent_options` that each policy takes. Refuse one that none takes."""
    given = options.get("agent_options")
    if not given:
        return [{} for _ in policies]
    trusts_code = options.get("trust_code", False)
    taken = [_options_taken(policy, given, trusts_code) for policy in policies]
    known = {name for names in taken for name in names}
    for name in given:
        if name not in known:
            message = f"No agent in --policy takes {name} in --agent_options."
            if known:
                message += f" {did_you_mean(name, known)}"
            raise OnavError(message)
    return [{name: given[name] for name in given if name in names} for names in taken]


def _options_taken(policy: str, given: Collection[str], trusts_code: bool) -> Collection[str]:
    """Return the names of an agent's options, or all that are `given` if they cannot be listed."""
    kind = kind_of(policy)
    if kind == "scripted":
        return ()
    if kind == "class":
        parameters = inspect.signature(agent_class(policy)).parameters
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return given
        return parameters.keys()
    built = stored_policy(local_policy(policy, trusts_code)).build()
    try:
        return built.acting_options({})
    except OnavError:  # One of them has no default.
        return given
