"""What releases 1 and 2 meant by the options of their encoders, and what release 2 exported."""

import hashlib

from onav.support.components import Component, import_class, option_names, with_defaults
from onav.support.fingerprints import differences

_RELEASE_2_RUNNER = "f21a288b209790b397530aa7ea1337656a987b814a2258f2dd02aa5290f3200d"


def is_former_runner(content: bytes) -> bool:
    """Return True for release 2's onav_agent.py, unedited. It cannot run today's graphs."""
    return hashlib.sha256(content).hexdigest() == _RELEASE_2_RUNNER


def upgraded_encoder_options(stored: Component) -> Component:
    """Return today's options for an encoder's stored ones. Later ones come back as they are."""
    return _as_formerly_meant(stored, stored)


def were_formerly_stored_for(stored: Component, component: Component) -> bool:
    """Return True if release 1 or 2 stored these options when a recipe named this very encoder."""
    if stored["class_path"] != component["class_path"]:
        return False
    then = upgraded_encoder_options(stored)
    if then == stored:
        return False
    now = _as_formerly_meant(component, stored)
    changes = differences(with_defaults(then, object), with_defaults(now, object))
    return all(name.partition(".")[0] in ("weights", "architecture") for name, _, _ in changes)


def _as_formerly_meant(options: Component, stored: Component) -> Component:
    """Return today's options for what releases 1 and 2 made of `options`.

    `stored` gives any value that was left to a shipped recipe or to a default then.
    """
    cls = import_class(options["class_path"], object)
    if issubclass(cls, import_class("onav.encoders.Text", object)):
        # Text was always cut, and no `cut` was stored.
        if "cut" not in options and "cut" in option_names(cls):
            return {"max_tokens": stored["max_tokens"], **options, "cut": True}
    elif issubclass(cls, import_class("onav.encoders.Timm", object)):
        # `timm` was the default, and cropped the centre of every model. It stored no crop_mode.
        is_timm = options.get("preprocessing", "timm") == "timm"
        if "preprocessing" in stored and is_timm and not options.get("crop_mode"):
            return options | {"preprocessing": "center"}
    return options
