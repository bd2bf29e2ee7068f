"""Libraries that only some features need."""

import re
import shlex
from importlib.metadata import distributions
from importlib.util import find_spec

from onav.support.errors import OnavError


def missing_extra(extra: str, feature: str) -> OnavError:
    cure = f'Run `pip install ".[{extra}]"` in a clone of onav'
    packages = _packages_of(extra)
    if packages:
        cure += f", or `pip install {shlex.join(packages)}` anywhere"
    return OnavError(f"{feature} needs the extra `{extra}`. {cure}.")


def _packages_of(extra: str) -> list[str]:
    """Return what an extra requires, as the installed onav declares it."""
    requirements = [line for each in distributions(name="onav") for line in each.requires or ()]
    matches = [re.fullmatch(rf"(.+); extra == .{extra}.", line) for line in requirements]
    return list(dict.fromkeys(match[1] for match in matches if match))


def require_extra(extra: str, feature: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise missing_extra(extra, feature)
