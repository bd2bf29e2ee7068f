"""Policies on the Hugging Face Hub, named hf://OWNER/NAME[@REVISION][/FOLDER]."""

import re
from pathlib import Path

from onav.support.components import require_only_onavs_classes
from onav.support.errors import OnavError, log, reason_of
from onav.support.files import is_on_hub, local_path, without_credentials
from onav.support.json_files import read_json

_NAME = re.compile(r"hf:/+([\w.-]+/[\w.-]+)(?:@([\w.-]+))?((?:/[\w-][\w.-]*)*)/?")
_WEIGHTS = ("model.safetensors", "encoders/*.safetensors")


def local_policy(given: str | Path, trust_code: bool = False) -> Path:
    """An `hf://` name is downloaded to the Hub's cache. No code and no pickle comes with it."""
    if not is_on_hub(given):
        return local_path(given)
    if not (parts := _NAME.fullmatch(str(given))):
        shown = without_credentials(str(given))
        raise OnavError(f"Write {shown} as hf://OWNER/NAME, with any @REVISION and /FOLDER.")
    from huggingface_hub import model_info, snapshot_download

    repository, revision, folder = parts[1], parts[2], Path(parts[3].lstrip("/"))
    name = f"hf://{str(given)[3:].lstrip('/')}"

    def download(*files: str) -> Path:
        wanted = [str(folder / file) for file in files]
        try:
            return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted))
        except Exception as error:  # The Hub's client raises many kinds.
            raise OnavError(
                f"Cannot download {name} ({reason_of(error)}). Check the name and the network, and "
                "run `hf auth login` if it is private."
            ) from None

    def require_acceptable(config: Path) -> None:
        content = read_json(config, dict) if config.is_file() else {}
        if content.get("format") != "onav-policy":
            raise OnavError(f"{name} holds no onav policy.")
        # Training's settings name losses and augmentations, which loading does not import.
        if not trust_code:
            cure = "pass --trust_code to `eval` or `export`, or trust_code=True to load_agent"
            require_only_onavs_classes(content | {"training": None}, name, cure)

    require_acceptable(download("config.json") / folder / "config.json")
    whole = download("config.json", *_WEIGHTS) / folder
    require_acceptable(whole / "config.json")  # The branch may have moved meanwhile.
    try:
        model_info(repository, revision=revision)
    except Exception as error:  # The download has fallen back on its cache without a word.
        log.warning(f"Using the cached copy of {name}, which may be old ({reason_of(error)}).")
    return whole
