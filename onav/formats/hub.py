"""Policies on the Hugging Face Hub, named hf://OWNER/NAME[@REVISION][/FOLDER]."""

import re
from pathlib import Path

from onav.formats.policy_names import refuse_ambiguous_policy
from onav.support.components import require_only_onavs_classes
from onav.support.errors import OnavError, reason_of
from onav.support.files import is_on_hub, local_path, without_credentials
from onav.support.json_files import read_json

_NAME = re.compile(r"hf:/+([\w.-]+/[\w.-]+)(?:@([\w.-]+))?((?:/[\w-][\w.-]*)*)/?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_WEIGHTS = ("model.safetensors", "encoders/*.safetensors")


def local_policy(given: str | Path, trust_code: bool = False) -> Path:
    """Return a policy's local path. An `hf://` name is first downloaded to the Hub's cache."""
    if is_on_hub(given):
        return _download_policy(str(given), trust_code)
    refuse_ambiguous_policy(given)
    return local_path(given)


def _download_policy(given: str, trust_code: bool) -> Path:
    """Download a policy's settings and weights. No code and no pickle comes with them."""
    from huggingface_hub import snapshot_download

    parts = _NAME.fullmatch(given)
    if not parts:
        shown = without_credentials(given)
        raise OnavError(f"Write {shown} as hf://OWNER/NAME, with any @REVISION and /FOLDER.")
    repository, revision, subfolder = parts.groups()
    folder = Path(subfolder.lstrip("/"))
    name = "hf://" + given.removeprefix("hf:").lstrip("/")
    commit = _current_commit(repository, revision, name)

    def download(*files: str) -> Path:
        wanted = [str(folder / file) for file in files]
        try:
            snapshot = Path(snapshot_download(repository, revision=revision, allow_patterns=wanted))
        except Exception as error:  # The Hub's client raises many kinds.
            raise _cannot_download(name, reason_of(error)) from None
        # The client falls back on its cache without a word, and the branch may have moved.
        if commit is not None and snapshot.name != commit:
            raise _cannot_download(name, f"the Hub no longer gives its commit {commit}")
        return snapshot / folder

    config = download("config.json") / "config.json"
    content = read_json(config, dict) if config.is_file() else {}
    if content.get("format") != "onav-policy":
        raise OnavError(f"{name} holds no onav policy.")
    if not trust_code:
        # Training's settings name losses and augmentations, which loading does not import.
        require_only_onavs_classes(content | {"training": None}, name)
    return download("config.json", *_WEIGHTS)


def _current_commit(repository: str, revision: str | None, name: str) -> str | None:
    """Ask the Hub what a branch or a tag is now. Return None if the cached copy may serve."""
    from huggingface_hub import constants, model_info

    if constants.HF_HUB_OFFLINE or _COMMIT.fullmatch(revision or ""):
        return None
    try:
        return model_info(repository, revision=revision).sha
    except Exception as error:  # The Hub's client raises many kinds.
        raise _cannot_download(name, reason_of(error)) from None


def _cannot_download(name: str, reason: str) -> OnavError:
    return OnavError(
        f"Cannot download {name} ({reason}). Check the name and the network, and run `hf auth "
        "login` if it is private. A cached copy may be old, so it serves only for @COMMIT, or with "
        "HF_HUB_OFFLINE=1."
    )
