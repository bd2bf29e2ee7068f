"""`onav merge`."""

import filecmp
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from onav.encoders.transformers_model import quiet_transformers
from onav.encoders.vlm.base_model import BaseModel
from onav.formats.hub import local_policy
from onav.jobs.outputs import WORK_FOLDER, Output
from onav.policies.saved import SavedPolicy, load_policy
from onav.policies.vlm.policy import VLM
from onav.policies.vlm.tuning import merged_weights
from onav.policies.vlm.words import ActionWords
from onav.support.components import import_class
from onav.support.errors import OnavError, log
from onav.support.files import locked
from onav.support.process_state import public_function
from onav.support.trust import honours_trust_code

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_ONE_FILE = "1000GB"


@public_function
@honours_trust_code
def merge(policy: str | Path, out: str | Path, *, trust_code: bool = False) -> Path:
    """Write a VLM's base model with what was trained, as a folder that transformers loads.

    Returns the folder. Its weights are float32, and its processor gives frames the policy's tokens.

    Args:
        policy: A policy folder, a run, a checkpoint or an `hf://` name.
        out: The folder to write.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
    """
    path = local_policy(policy, trust_code)
    output = Output(out, "merge", [path])
    saved = load_policy(path)
    class_path = saved.card.policy["class_path"]
    if not issubclass(import_class(class_path, object), VLM):
        raise OnavError(f"{policy} is a {class_path}, which has no base model. Use `onav export`.")
    trained = _in_float32(saved)
    _require_nothing_left_out(trained)
    output.claim({}, {"policy": saved.fingerprint}, starts_anew=output.is_blank)

    model, processor = _merged(trained, saved.card.policy)
    draft = output.folder / WORK_FOLDER
    with locked(output.folder / ".lock", f"Another job is writing {out}."):
        shutil.rmtree(draft, ignore_errors=True)
        with quiet_transformers():
            model.save_pretrained(draft, max_shard_size=_ONE_FILE)
            processor.save_pretrained(draft)
        shutil.copymode(draft / _CONFIG, draft / _WEIGHTS)  # The library makes that file private.
        files = [file for file in draft.iterdir() if not _is_in(output.folder, file)]
        if not files:
            log.info(f"{out} is already complete.")
        # Without its configuration, a folder that a kill cut short cannot pass for a model.
        for file in sorted(files, key=lambda file: file.name == _CONFIG):
            os.replace(file, output.folder / file.name)
        shutil.rmtree(draft)
    return output.folder


def _is_in(folder: Path, file: Path) -> bool:
    there = folder / file.name
    return there.is_file() and filecmp.cmp(file, there, shallow=False)


def _in_float32(saved: SavedPolicy) -> VLM:
    """Build the policy with weights to which an adapter can be added without rounding it away."""
    card = msgspec.structs.replace(saved.card, policy=saved.card.policy | {"dtype": "float32"})
    policy = replace(saved, card=card).build()
    assert isinstance(policy, VLM)
    return policy


def _require_nothing_left_out(policy: VLM) -> None:
    """Refuse a policy with trained parts that the model has no place for."""
    if not isinstance(policy.head, ActionWords):
        part = "its head"
    elif policy.state:
        part = f"its input of {', '.join(policy.state.reads)}"
    else:
        return
    raise OnavError(
        f"The policy cannot be merged: the model has no place for {part}, and without that would "
        "not act as it does. Use onav.load_agent."
    )


def _merged(policy: VLM, options: dict[str, Any]) -> tuple[Any, Any]:
    """Return a whole model with the policy's weights, and its processor."""
    tower = policy.spec.encoders.get(policy.streams.frames[0], options)
    files = (options["model"], options["commit"], options["digest"])
    base = BaseModel(*files, tower["frame_tokens"])
    model = base.load(options["layers"], tower["vision_layers"])
    language_model = getattr(model.model, base.family.language_model)
    language_model.load_state_dict(merged_weights(policy.language_model))
    if options["tune"] == "all" and policy.vision:
        model.model.load_state_dict(policy.vision.model.state_dict(), strict=False)
    if isinstance(policy.head, ActionWords):
        model.lm_head.load_state_dict({"weight": policy.head.vocabulary})
    return model, base.processor
