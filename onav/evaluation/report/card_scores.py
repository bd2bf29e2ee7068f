"""`onav card`."""

from collections.abc import Sequence
from pathlib import Path

from onav.evaluation.report.comparison import Row, read_rows
from onav.evaluation.report.tables import ScoreTable
from onav.evaluation.report.text_formats import markdown
from onav.formats.model_card import README, describe_policy
from onav.formats.run import find_policy
from onav.policies.saved import load_policy
from onav.spec.protocol import Protocol
from onav.support.errors import OnavError, as_markdown_text
from onav.support.files import as_paths, local_path
from onav.support.fingerprints import differences
from onav.support.process_state import public_function
from onav.support.sharing import shareable
from onav.support.trust import honours_trust_code

_COLUMNS = ("simulator", "actions", "seeds", "episodes", "success", "spl")


@public_function
@honours_trust_code
def write_model_card(
    policy: str | Path, evaluations: str | Path | Sequence[str | Path], *, trust_code: bool = False
) -> Path:
    """Put a policy's scores into its model card, the README.md in its folder. Returns that path.

    Args:
        policy: A policy folder or a run.
        evaluations: The folders of its evaluations. They replace any that the card has.
        trust_code: Open a policy although it names code that came with it.
    """
    path = local_path(policy)
    saved = load_policy(path)
    rows = read_rows(as_paths(evaluations))
    if find_policy(path) != path or not (saved.folder / "config.json").is_file():
        raise OnavError(f"A model card goes into a policy folder of your own, unlike {policy}.")
    fingerprint = saved.fingerprint
    for row in rows:
        for each in row.evaluations:
            if each.summary.policy.fingerprint != fingerprint:
                raise OnavError(f"{each.folder} is an evaluation of another policy than {policy}.")

    scores = ScoreTable(rows)
    others = [name for name in scores.usual_columns(".md") if name not in _COLUMNS]
    text = markdown([scores.table([*_COLUMNS, *others], ".md")]) + "\n"
    for row in rows:
        text += f"- {as_markdown_text(_what_was_played(row, saved.card.inputs.protocols))}.\n"
    describe_policy(saved.folder, saved.card, fingerprint, text)
    return saved.folder / README


def _what_was_played(row: Row, trained_under: Sequence[Protocol]) -> str:
    summary = row.summary
    sentence = (
        f"{row.plain_name} played the episodes {summary.fingerprints['episodes']} in "
        f"{summary.all.scenes} scene(s), under the protocol below"
    )
    same_task = [each for each in trained_under if each.task == summary.protocol.task]
    trained = (same_task or trained_under)[0]
    changes = differences(shareable(summary.protocol), shareable(trained))
    if changes:
        sentence += " but with " + ", ".join(f"{name} {played}" for name, played, _ in changes)
    return sentence
