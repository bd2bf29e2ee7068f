"""`onav card`."""

from collections.abc import Sequence
from pathlib import Path

from onav.evaluation.report.comparison import read_rows
from onav.evaluation.report.tables import ScoreTable
from onav.evaluation.report.text_formats import markdown
from onav.inference.folder import load_policy
from onav.inference.model_card import README, describe_policy
from onav.inference.run_files import find_policy
from onav.support.errors import OnavError
from onav.support.files import as_paths, local_path
from onav.support.process_state import restores_process_state

_COLUMNS = ("simulator", "actions", "episodes", "success", "spl")


@restores_process_state
def write_model_card(policy: str | Path, evaluations: str | Path | Sequence[str | Path]) -> Path:
    """Put a policy's scores into its model card, the README.md in its folder. Returns that path.

    Args:
        policy: A policy folder or a run.
        evaluations: Folders of its evaluations. They replace any that the card has.
    """
    path = local_path(policy)
    saved, rows = load_policy(path), read_rows(as_paths(evaluations))
    if find_policy(path) != path or not (saved.folder / "config.json").is_file():
        raise OnavError(f"A model card goes into a policy folder of your own, unlike {policy}.")
    fingerprint = saved.fingerprint
    for evaluation in (each for row in rows for each in row.evaluations):
        if evaluation.summary.policy.fingerprint != fingerprint:
            raise OnavError(
                f"{evaluation.folder} is an evaluation of another policy than {policy}."
            )
    scores = ScoreTable(rows, None)
    others = [name for name in scores.usual_columns(".md") if name not in _COLUMNS]
    table = markdown([scores.table([*_COLUMNS, *others], ".md")])
    describe_policy(saved.folder, saved.card, fingerprint, table)
    return saved.folder / README
