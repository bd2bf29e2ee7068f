"""A policy folder's README.md, as the Hugging Face Hub shows it. Only a marked part is onav's."""

import re
import textwrap
from pathlib import Path

import msgspec
import yaml

from onav.formats.inputs import EncoderCard
from onav.formats.policy import PolicyCard
from onav.support.errors import as_markdown_text, log
from onav.support.files import write_bytes, write_json
from onav.support.sharing import shareable

README = "README.md"
_END = "<!-- onav: end -->"
_OWN_PART = re.compile(
    rb"<!-- onav: policy (\w+)\.(?:(?!<!-- onav: ).)*" + _END.encode(), re.DOTALL
)
_FRONT_MATTER = """---
library_name: onav
pipeline_tag: robotics
tags: [embodied-ai, habitat, imitation-learning, navigation]
---

"""
_NO_SCORES = "None are recorded. `onav card --policy FOLDER --evaluations RESULTS...` adds them.\n"
_MOST_GOALS = 40


def _as_yaml(value: object) -> str:
    """An indented block, which nothing in it can end."""
    text = yaml.safe_dump(
        msgspec.json.decode(msgspec.json.encode(shareable(value))), sort_keys=False
    )
    return textwrap.indent(text.replace("<!--", "<! --"), "    ")


def _described(card: PolicyCard, fingerprint: str, scores: str) -> str:
    training, goals = card.training, sorted(card.trained_goals)
    more = f" and {len(goals) - _MOST_GOALS} more" * (len(goals) > _MOST_GOALS)
    encoders = {name: each.chosen for name, each in card.inputs.encoders.items()}
    encoders |= {n: EncoderCard(each).chosen for n, each in (card.backbones or {}).items()}
    facts = {
        "Goals": ", ".join(goals[:_MOST_GOALS]) + more,
        "Scenes": len(training.scenes) or None,
        "Datasets, by fingerprint": ", ".join(map(str, training.settings.get("data") or ())),
        "Optimizer steps": training.step,
        "Seed": training.seed,
        "Height above the start, for its trail": card.height or None,
    }
    listed = (
        f"- {k}: {as_markdown_text(str(v))}\n" for k, v in facts.items() if v not in ("", None)
    )
    kind = as_markdown_text(card.policy["class_path"].rpartition(".")[2])
    return (
        f"<!-- onav: policy {fingerprint}. onav rewrites this part, so write outside it. -->\n"
        f"# A navigation policy: {kind}\n\nIt is for onav. Give this folder, or its "
        "`hf://OWNER/NAME`, to `onav eval --policy`, `onav export --policy` or `onav.load_agent`."
        f"\n\n## Scores\n\n{scores}\n## Training data\n\n{''.join(listed)}\n"
        "## Protocol\n\nThe body, cameras and rules that it was trained for, in metres and degrees:"
        f"\n\n{_as_yaml(card.inputs.protocols)}\n## Model and training\n\n"
        f"{_as_yaml({'encoders': encoders, **training.settings, 'policy': card.policy})}\n{_END}"
    )


def _withhold_private_settings(folder: Path, card: PolicyCard) -> None:
    """Releases 1 and 2 stored every setting, and a card is written in order to share its folder."""
    if card.shared() != card:
        write_json(folder / "config.json", card.shared())
        log.info(f"Private settings of its training are now left out of {folder / 'config.json'}.")


def describe_policy(
    folder: Path, card: PolicyCard, fingerprint: str, scores: str | None = None
) -> None:
    """Scores stay as long as the weights do. Only with `scores` is a user's README added to."""
    _withhold_private_settings(folder, card)
    path = folder / README
    part = _described(card, fingerprint, scores or _NO_SCORES).encode()
    before = path.read_bytes() if path.exists() else _FRONT_MATTER.encode()
    if own := _OWN_PART.search(before):
        if scores or own[1] != fingerprint.encode():
            write_bytes(path, before[: own.start()] + part + before[own.end() :])
    elif scores or not path.exists():
        write_bytes(path, before.rstrip() + b"\n\n" + part + b"\n")
