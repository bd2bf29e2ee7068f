"""Who wrote each setting of a recipe: a shipped recipe, a file of the user's, or an option."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from onav.support.errors import OnavError
from onav.support.settings import layers_of, merge, shipped_folder

WITHOUT_EFFECT = "without_effect"
"""Under this key, a run's config.yaml lists what it spells out although the run never used it."""
_RUNS_HEADER = b"# Data: "


class Origin(NamedTuple):
    """One setting as it was written, and the layer that wrote it."""

    setting: str
    value: Any
    file: Path | None
    """An option has no file."""
    rank: int
    """A layer of a higher rank overrides one of a lower."""
    is_only_spelt_out: bool
    """If True, a run's config.yaml holds it as that run inherited it, and nobody chose it."""

    @property
    def is_option(self) -> bool:
        return self.file is None

    @property
    def is_own(self) -> bool:
        """Return True if the user wrote it, and not a shipped recipe."""
        return self.file is None or not _is_shipped(self.file)

    @property
    def place(self) -> str:
        if self.file is None:
            return "as an option"
        if self.is_own:
            return f"in {self.file}"
        return f"in {self.file.stem}"

    def __str__(self) -> str:
        if self.is_option:
            return f"--{self.setting}"
        return f"{self.setting} {self.place}"


@dataclass(frozen=True)
class Written:
    """The origins of a recipe's settings."""

    origins: Mapping[str, Origin] = field(default_factory=dict)
    """The keys are dotted names. A setting that was left at its default has no origin."""
    shipped_base: str = ""
    """This names the shipped recipe that was given, or that the user's builds on."""

    def under(self, setting: str) -> list[Origin]:
        """Return the origin of a setting, or those of all the settings in a section."""
        return [each for name, each in self.origins.items() if is_within(name, setting)]

    def is_own(self, setting: str) -> bool:
        return any(origin.is_own for origin in self.under(setting))

    def without(self, *sections: str) -> "Written":
        """Return the origins of all settings but those in these sections."""
        kept = {name: each for name, each in self.origins.items() if not is_within(name, *sections)}
        return Written(kept, self.shipped_base)

    def refuse_other_option(self, setting: str, value: object, flag: str) -> None:
        """Refuse a setting among the options if `flag`, which stands for it, says otherwise."""
        origin = self.origins.get(setting)
        if origin and origin.is_option and str(origin.value) != str(value):
            raise OnavError(f"{flag} is {value}, and {origin} is {origin.value}. Give only one.")

    @property
    def options(self) -> list[Origin]:
        return [origin for origin in self.origins.values() if origin.is_option]


def is_within(setting: str, *sections: str) -> bool:
    return any(setting == each or setting.startswith(f"{each}.") for each in sections)


def leaves(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested settings under its dotted name."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_shipped(file: Path) -> bool:
    return file.resolve().parent == shipped_folder("configs") / "recipes"


def read_layers(name: str | Path, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], Written]:
    """Lay a recipe over its bases, and the options over that. Return the result and its origins."""
    files = layers_of("recipe", name, file_settings=["protocol"])
    layers = [*reversed(files.items()), (None, dict(overrides))]
    content: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    for rank, (file, settings) in enumerate(layers):
        own = _origins_in_layer(settings, file, rank)
        if "schedule.epochs" in own and "schedule.steps" in origins:
            content = merge(content, {"schedule.steps": None})  # Or the base's steps would win.
            del origins["schedule.steps"]
        for origin in own.values():
            if origin.value is None and not origin.is_only_spelt_out:
                _require_something_to_remove(origin, content)
        content = merge(content, settings)
        origins |= own

        present = dict(leaves(content))
        dropped = [origins.pop(setting) for setting in list(origins) if setting not in present]
        if file is None:
            _require_options_kept(overrides, dropped)
    shipped_base = next((file.stem for file in files if _is_shipped(file)), "")
    return content, Written(origins, shipped_base)


def _origins_in_layer(settings: dict[str, Any], file: Path | None, rank: int) -> dict[str, Origin]:
    spelt_out = _take_spelt_out(settings, file) if file else {}
    origins = {}
    for setting, value in leaves(merge({}, settings)):
        listed = f"{WITHOUT_EFFECT}.{setting}"
        is_only_spelt_out = listed in spelt_out and spelt_out[listed] == value
        origins[setting] = Origin(setting, value, file, rank, is_only_spelt_out)
    return origins


def _take_spelt_out(settings: dict[str, Any], file: Path) -> dict[str, Any]:
    """Take the list of unused settings out of a run's config.yaml. Other files have none."""
    if WITHOUT_EFFECT in settings:
        return dict(leaves({WITHOUT_EFFECT: settings.pop(WITHOUT_EFFECT)}))
    if file.read_bytes().startswith(_RUNS_HEADER):
        return _spelt_out_without_a_list(settings)
    return {}


def _spelt_out_without_a_list(settings: dict[str, Any]) -> dict[str, Any]:
    """Count every setting as spelt out, in the config.yaml of a run that lists none as unused."""
    rules = settings.get("packing")
    if isinstance(rules, dict) and rules.get("failed") == "keep":
        del rules["failed"]  # Such a run had this as its default.
    return dict(leaves({WITHOUT_EFFECT: settings}))


def _require_options_kept(overrides: Mapping[str, Any], dropped: list[Origin]) -> None:
    """Refuse an option that names a class alone, if that drops what the user's files say.

    To give a class with its section, as in `policy: {class_path: ...}`, is to start it anew.
    """
    for option, class_path in overrides.items():
        section, _, last = option.rpartition(".")
        lost = [each for each in dropped if each.is_own and is_within(each.setting, section)]
        if last == "class_path" and lost:
            names = sorted(each.setting.removeprefix(f"{section}.") for each in lost)
            raise OnavError(
                f"--{option} would drop what {lost[0].file} says of {section}: "
                f"{', '.join(names)}. Give those as options too, or start anew with "
                f"--{section} '{{class_path: {class_path}}}'."
            )


def _require_something_to_remove(null: Origin, earlier: Mapping[str, Any]) -> None:
    """Refuse a null for a loss or a sensor that the earlier layers lack, as it must be misspelt."""
    section, _, name = null.setting.partition(".")
    if section not in ("losses", "sensors") or not name or "." in name:
        return
    if not any(is_within(setting, null.setting) for setting, _ in leaves(earlier)):
        raise OnavError(f"{null} is null, but the recipe has no such entry to remove.")
