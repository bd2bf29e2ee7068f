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
    """Return an indented block, which nothing in it can end."""
    plain = msgspec.json.decode(msgspec.json.encode(shareable(value)))
    text = yaml.safe_dump(plain, sort_keys=False)
    return textwrap.indent(text.replace("<!--", "<! --"), "    ")


def _training_data(card: PolicyCard) -> str:
    """Return a list of what is known of the policy's data."""
    training = card.training
    goals = sorted(card.trained_goals)
    named_goals = ", ".join(goals[:_MOST_GOALS])
    if len(goals) > _MOST_GOALS:
        named_goals += f" and {len(goals) - _MOST_GOALS} more"
    facts = {
        "Goals": named_goals,
        "Actions that it is kept to": ", ".join(card.actions or ()),
        "Scenes": len(training.scenes) or None,
        "Datasets, by fingerprint": ", ".join(map(str, training.settings.get("data") or ())),
        "Optimizer steps": training.step,
        "Seed": training.seed,
        "Height above the start, for its trail": card.height or None,
    }
    return "".join(
        f"- {name}: {as_markdown_text(str(value))}\n"
        for name, value in facts.items()
        if value not in ("", None)
    )


def _own_part(card: PolicyCard, fingerprint: str, scores: str) -> str:
    encoders = {name: encoder.chosen for name, encoder in card.inputs.encoders.items()}
    for name, options in (card.backbones or {}).items():
        encoders[name] = EncoderCard(options).chosen
    settings = {"encoders": encoders, **card.training.settings, "policy": card.policy}
    kind = as_markdown_text(card.policy["class_path"].rpartition(".")[2])
    return (
        f"<!-- onav: policy {fingerprint}. onav rewrites this part, so write outside it. -->\n"
        f"# A navigation policy: {kind}\n\n"
        "It is for onav. Give this folder, or its `hf://OWNER/NAME`, to `onav eval --policy` or "
        "`onav.load_agent`.\n\n"
        f"## Scores\n\n{scores}\n"
        f"## Training data\n\n{_training_data(card)}\n"
        "## Protocol\n\n"
        "The body, cameras and rules that it was trained for, in metres and degrees:\n\n"
        f"{_as_yaml(card.inputs.protocols)}\n"
        f"## Model and training\n\n{_as_yaml(settings)}\n{_END}"
    )


def _withhold_private_settings(folder: Path, card: PolicyCard) -> None:
    """Take any private settings out of config.json, since the folder is about to be shared."""
    if card.shared() != card:
        write_json(folder / "config.json", card.shared())
        log.info(f"Private settings of its training are now left out of {folder / 'config.json'}.")


def describe_policy(
    folder: Path, card: PolicyCard, fingerprint: str, scores: str | None = None
) -> None:
    """Write onav's part of a policy's README.

    Scores stay as long as the weights do. A README of the user's is added to only with `scores`.
    """
    _withhold_private_settings(folder, card)
    path = folder / README
    part = _own_part(card, fingerprint, scores or _NO_SCORES).encode()
    before = path.read_bytes() if path.exists() else _FRONT_MATTER.encode()
    old_part = _OWN_PART.search(before)
    if old_part:
        if scores or old_part[1] != fingerprint.encode():
            write_bytes(path, before[: old_part.start()] + part + before[old_part.end() :])
    elif scores or not path.exists():
        write_bytes(path, before.rstrip() + b"\n\n" + part + b"\n")
