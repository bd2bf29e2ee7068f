"""Libraries that only some features need."""

from importlib.util import find_spec

from onav.support.errors import OnavError


def missing_extra(extra: str, feature: str) -> OnavError:
    return OnavError(
        f'{feature} needs the extra `{extra}`. Run `pip install ".[{extra}]"` in onav\'s folder, '
        f'or `pip install "onav[{extra}] @ URL"` with the wheel or the git+URL that it came from.'
    )


def require_extra(extra: str, feature: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise missing_extra(extra, feature)
