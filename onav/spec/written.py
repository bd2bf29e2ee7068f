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


class Layer(NamedTuple):
    file: Path | None
    """None for the options."""
    settings: dict[str, Any]


class Origin(NamedTuple):
    setting: str
    value: Any
    file: Path | None
    rank: int
    """A layer of a higher rank overrides one of a lower."""
    is_only_spelt_out: bool
    """Whether a run's config.yaml holds it as that run inherited it, and nobody chose it."""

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
        return f"in {self.file if self.is_own else self.file.stem}"

    def __str__(self) -> str:
        return f"--{self.setting}" if self.is_option else f"{self.setting} {self.place}"


@dataclass(frozen=True)
class Written:
    origins: Mapping[str, Origin] = field(default_factory=dict)
    """By dotted name. A setting that was left at its default has none."""
    shipped_base: str = ""
    """The name of the shipped recipe that was given, or that the user's builds on."""

    def under(self, setting: str) -> list[Origin]:
        """Return the origin of a setting, or those of all the settings in a section."""
        return [each for name, each in self.origins.items() if is_within(name, setting)]

    def is_own(self, setting: str) -> bool:
        return any(origin.is_own for origin in self.under(setting))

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


def _spelt_out_in(layer: Layer) -> dict[str, Any]:
    """Take a run's list of unused settings out of its layer. Release 2 wrote no such list."""
    if layer.file and WITHOUT_EFFECT in layer.settings:
        return dict(leaves({WITHOUT_EFFECT: layer.settings.pop(WITHOUT_EFFECT)}))
    if layer.file and layer.file.read_bytes().startswith(_RUNS_HEADER):
        rules = layer.settings.get("packing")
        if isinstance(rules, dict) and rules.get("failed") == "keep":
            del rules["failed"]  # That was the default, which the file only spelt out.
        return dict(leaves({WITHOUT_EFFECT: layer.settings}))
    return {}


def read_layers(name: str | Path, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], Written]:
    """Lay a recipe over its bases, and the options over that. Return the result and its origins."""
    content: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    shipped_base = ""
    files = layers_of("recipe", name, file_settings=["protocol"])
    layers = [Layer(*each) for each in reversed(files.items())]
    for rank, layer in enumerate([*layers, Layer(None, dict(overrides))]):
        spelt_out = _spelt_out_in(layer)
        own = dict(leaves(merge({}, layer.settings)))
        if "schedule.epochs" in own and "schedule.steps" in origins:
            content = merge(content, {"schedule.steps": None})  # Or the base's steps would win.
            del origins["schedule.steps"]
        earlier = dict(leaves(content))
        content = merge(content, layer.settings)
        present = dict(leaves(content))
        for setting, value in own.items():
            listed = f"{WITHOUT_EFFECT}.{setting}"
            is_only_spelt_out = listed in spelt_out and spelt_out[listed] == value
            origins[setting] = Origin(setting, value, layer.file, rank, is_only_spelt_out)
            if value is None and not is_only_spelt_out:
                _require_something_to_remove(origins[setting], earlier)
        if layer.file is None:
            dropped = [each for setting, each in origins.items() if setting not in present]
            _require_options_kept(overrides, dropped)
        origins = {setting: each for setting, each in origins.items() if setting in present}
        if layer.file and _is_shipped(layer.file):
            shipped_base = layer.file.stem
    return content, Written(origins, shipped_base)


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
    """Users choose the names of losses and sensors, so a misspelt one would pass as another."""
    section, _, name = null.setting.partition(".")
    if section not in ("losses", "sensors") or not name or "." in name:
        return
    if not any(is_within(setting, null.setting) for setting in earlier):
        raise OnavError(f"{null} is null, but the recipe has no such entry to remove.")
