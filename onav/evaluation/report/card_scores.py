"""`onav card`."""

from collections.abc import Sequence
from pathlib import Path

from onav.evaluation.report.comparison import read_rows
from onav.evaluation.report.tables import ScoreTable
from onav.evaluation.report.text_formats import markdown
from onav.formats.model_card import README, describe_policy
from onav.formats.run import find_policy
from onav.policies.saved import load_policy
from onav.support.errors import OnavError, as_markdown_text
from onav.support.files import as_paths, local_path
from onav.support.fingerprints import differences
from onav.support.process_state import restores_process_state
from onav.support.sharing import shareable
from onav.support.trust import honours_trust_code

_COLUMNS = ("simulator", "actions", "episodes", "success", "spl")


@restores_process_state
@honours_trust_code
def write_model_card(
    policy: str | Path, evaluations: str | Path | Sequence[str | Path], *, trust_code: bool = False
) -> Path:
    """Put a policy's scores into its model card, the README.md in its folder. Returns that path.

    Args:
        policy: A policy folder or a run.
        evaluations: Folders of its evaluations. They replace any that the card has.
        trust_code: Open a policy although it names code that came with it.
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
    table = markdown([scores.table([*_COLUMNS, *others], ".md")]) + "\n"
    for row in rows:
        protocols, played = saved.card.inputs.protocols, row.summary.protocol
        trained = next((each for each in protocols if each.task == played.task), protocols[0])
        changed = differences(shareable(played), shareable(trained))
        changes = ", ".join(f"{name} {own}" for name, own, _ in changed)
        said = f"{row.plain_name} played the episodes {row.summary.fingerprints['episodes']} in "
        said += f"{row.summary.all.scenes} scene(s), under the protocol below"
        table += f"- {as_markdown_text(said + f' but with {changes}' * bool(changes))}.\n"
    describe_policy(saved.folder, saved.card, fingerprint, table)
    return saved.folder / README
