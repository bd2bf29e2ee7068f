"""`onav eval --policy A B ...`: an evaluation for each, in one folder."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onav.evaluation.evaluate import evaluate, stored_policy
from onav.evaluation.options import check_options, kind_of, options_for
from onav.formats.policy_names import refuse_ambiguous_policy
from onav.formats.run import run_of
from onav.jobs.outputs import Output
from onav.sim.experts.baselines import SCRIPTS
from onav.sim.jobs.job import EpisodesCrashed
from onav.support.errors import OnavError, log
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
    local = (name for name in policies if kind_of(name) == "trained" and not is_on_hub(name))
    paths = {name: Path(os.path.abspath(name)) for name in local}
    root = os.path.commonpath([path.parent for path in paths.values()] or [Path()])
    names = ["-".join(paths[p].relative_to(root).parts) if p in paths else p for p in policies]
    names = [name.removeprefix("hf:").strip("/").replace("/", "-") for name in names]
    if len(set(names)) < len(names):
        raise OnavError(f"--policy names {Counter(names).most_common(1)[0][0]} twice.")
    folder = Output(out, "eval of several policies", paths.values()).folder
    for name in names:  # Each would be refused, but only in its turn.
        Output(folder / name, "eval", paths.values())
    runs = Counter(run_of(stored_policy(Path(name)).folder.resolve()) for name in paths)
    summaries = {}
    crashes = []
    for policy, name in zip(policies, names, strict=True):
        own = options_for(kind_of(policy), options)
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
