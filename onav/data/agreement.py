"""What a recipe says about packing must be true of the data, or its name would mislabel a run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from onav.formats.dataset import Dataset
from onav.formats.inputs import Inputs
from onav.spec.protocol import SMALL_CAMERA_PROTOCOL, load_protocol, shipped_name_of
from onav.spec.recipe import FIXED_BY_PACKING, PackingRules, Recipe
from onav.spec.streams import is_frame_name
from onav.spec.written import Origin, Written, is_within
from onav.support.components import Component, with_defaults
from onav.support.errors import OnavError
from onav.support.fingerprints import differences

_GIVING_WAY = {
    "tiny-": FIXED_BY_PACKING,
    "frames": FIXED_BY_PACKING,
    "hm3d-pirlnav": ("protocol", "frames"),
    "hm3d-spoc": ("protocol", "frames"),
    "r2r-vlm": ("protocol", "frames"),
    "nomad": ("protocol", "frames"),
}
"""A shipped recipe whose name begins with one of these leaves those sections to the data."""
_NOT_COMPARED = ("weights", "architecture")
AsStored = Callable[[Component, Component], Component]
"""Given an encoder's options and the stored ones, it returns the former as packing would."""


class PackedOtherwise(OnavError):
    """The data lacks what the recipe makes of frames, or was made by other rules."""


class Disagreement(NamedTuple):
    """A setting that a recipe asks for, and that a dataset has otherwise."""

    setting: str
    asked: Any
    packed: Any
    origin: Origin
    dataset: Dataset

    def __str__(self) -> str:
        asked = f"{self.asked!r} {self.origin.place}"
        return f"{self.setting}: {asked}, {self.packed!r} in {self.dataset.folder}"


def refuse_disagreements(found: Sequence[Disagreement]) -> None:
    if found:
        raise PackedOtherwise(
            "The recipe disagrees with how the data was made. Run `onav pack` or `onav encode` "
            "with this recipe, or set these as the data has them, in the recipe or as options:"
            + "".join(f"\n  {each}" for each in found)
        )


def _is_imported(inputs: Inputs) -> bool:
    """Return True for features that another trainer made, which no shipped recipe describes."""
    of_unknown_origin = inputs.streams.keys() - {*inputs.encoders, *inputs.frames}
    return inputs.assumed or any(map(is_frame_name, of_unknown_origin))


def rules_of(dataset: Dataset) -> dict[str, str]:
    """Return the rules that it is known to be packed by. A robot's recordings record only one."""
    recorded = dataset.manifest.made_by.get("rules")
    if recorded is not None:
        return msgspec.structs.asdict(msgspec.convert(recorded, PackingRules))
    return {"blocked_steps": "drop" if dataset.manifest.inputs.blocked_steps_removed else "keep"}


def common_rules(datasets: Sequence[Dataset]) -> dict[str, str]:
    """Return the rules that none of the datasets is known to differ in."""
    known = [rules_of(dataset) for dataset in datasets]
    common = {}
    for rule, value in known[0].items():
        if all(rules.get(rule, value) == value for rules in known):
            common[rule] = value
    return common


def _obeys(dataset: Dataset, rule: str, asked: str) -> bool:
    """Return True if it was packed by that rule, or its index shows that it might have been."""
    packed = rules_of(dataset).get(rule)
    if rule == "overlong" and packed is None:
        packed = "keep"
    if packed in (None, asked):
        return True
    if rule == "failed" and asked != "keep":
        return not any(entry.success is False for entry in dataset.entries)
    if rule == "overlong" and packed == "keep":
        most = dataset.manifest.inputs.protocol.max_steps
        return all(entry.steps <= most for entry in dataset.entries)
    return False


class Comparison:
    """Compares a recipe with datasets. Each method yields the disagreements of one section."""

    def __init__(self, recipe: Recipe, written: Written, datasets: Sequence[Dataset]) -> None:
        self._recipe = recipe
        self._written = written
        self._datasets = datasets
        self._giving_way: tuple[str, ...] = ()
        for beginning, sections in _GIVING_WAY.items():
            if written.shipped_base.startswith(beginning):
                self._giving_way = sections
        if any(_is_imported(dataset.manifest.inputs) for dataset in datasets):
            self._giving_way = FIXED_BY_PACKING

    def _claims(self, setting: str) -> list[Origin]:
        """Return what the recipe says there, but for what a shipped recipe leaves to the data."""
        gives_way = is_within(setting, *self._giving_way)
        return [each for each in self._written.under(setting) if each.is_own or not gives_way]

    def protocol(self) -> Iterator[Disagreement]:
        """Compare the protocol with one dataset. Any others are of further tasks."""
        for origin in self._claims("protocol"):
            asked = load_protocol(self._recipe.protocol)
            same_task = [d for d in self._datasets if d.manifest.inputs.protocol.task == asked.task]
            is_for_houses = self._recipe.protocol.startswith(("houses-", SMALL_CAMERA_PROTOCOL))
            if is_for_houses and not origin.is_own and not same_task:
                return  # A recipe for generated houses serves all their tasks.
            dataset = (same_task or self._datasets)[0]
            packed = dataset.manifest.inputs.protocol
            found = differences(asked.for_any_episodes(), packed.for_any_episodes())
            if not found:
                continue
            shipped = shipped_name_of(packed)
            if shipped:
                yield Disagreement("protocol", self._recipe.protocol, shipped, origin, dataset)
            for name, ours, theirs in found:
                yield Disagreement(f"protocol.{name}", ours, theirs, origin, dataset)

    def rules(self, but: Sequence[str] = ()) -> Iterator[Disagreement]:
        """Compare the rules of packing, `but` for some.

        A rule that takes out failures or long demonstrations must hold of every dataset. Any
        other need hold only of one, so that datasets of different kinds can be mixed.
        """
        for origin in self._claims("packing"):
            rule = origin.setting.removeprefix("packing.")
            if rule in but or rule == "packing":
                continue
            asked = getattr(self._recipe.packing, rule)
            others = [each for each in self._datasets if not _obeys(each, rule, asked)]
            takes_out = rule in ("failed", "overlong") and asked != "keep"
            if not takes_out and len(others) < len(self._datasets):
                continue
            for dataset in others:
                packed = rules_of(dataset).get(rule, "keep")
                yield Disagreement(origin.setting, asked, packed, origin, dataset)

    def frames(self) -> Iterator[Disagreement]:
        dataset = self._datasets[0]
        for name, asked in self._recipe.frames.items():
            claims = self._claims(f"frames.{name}")
            packed = dataset.manifest.inputs.frames.get(name)
            if asked is None or not claims:
                continue
            if packed is None:
                is_own = any(each.is_own for each in claims)
                if is_own and name not in self._recipe.encoders_ahead:
                    yield Disagreement(f"frames.{name}", "stored", None, claims[0], dataset)
                continue
            for origin in claims:
                option = origin.setting.rpartition(".")[2]
                ours = getattr(asked, option, None)
                theirs = getattr(packed, option, None)
                if ours is not None and ours != theirs:
                    yield Disagreement(origin.setting, ours, theirs, origin, dataset)

    def encoders(
        self, inputs: Inputs, read: Sequence[str], as_stored: AsStored
    ) -> Iterator[Disagreement]:
        """Compare the encoders that run ahead. `inputs` are those of all the datasets."""
        packed = {name: card.options for name, card in inputs.encoders.items()}
        for name, codec in inputs.stored_codecs().items():
            # A policy's CNN reads stored frames as it reads small ones of that size.
            size = {"width": codec.width, "height": codec.height}
            packed[name] = {"class_path": "onav.encoders.SmallFrames", **size}
        inside = self._recipe.encoders_inside
        ahead = {name: each for name, each in self._recipe.encoders.items() if name not in inside}
        return self._components("encoders", ahead, packed, read, as_stored)

    def sensors(self, inputs: Inputs, read: Sequence[str]) -> Iterator[Disagreement]:
        return self._components("sensors", self._recipe.sensors, inputs.sensors, read, None)

    def _components(
        self,
        section: str,
        asked: Mapping[str, Component | None],
        packed: Mapping[str, Component],
        read: Sequence[str],
        as_stored: AsStored | None,
    ) -> Iterator[Disagreement]:
        for name, component in asked.items():
            setting = f"{section}.{name}"
            origins = self._claims(setting)
            claims = {each.setting.removeprefix(f"{setting}."): each for each in origins}
            is_own = any(each.is_own for each in claims.values())
            if not component or not claims or not (is_own or name in read):
                continue
            holders = [each for each in self._datasets if name in each.manifest.inputs.streams]
            dataset = (holders or self._datasets)[0]
            latest = max(claims.values(), key=lambda origin: origin.rank)
            # To name a class is to choose its defaults too.
            names_class = "class_path" in claims and claims["class_path"].is_own
            found = _differing_options(component, packed.get(name, {}), as_stored)
            for option, ours, theirs in found:
                is_claimed = any(is_within(option, claimed) for claimed in claims)
                if is_claimed or names_class or option == "class_path":
                    origin = claims.get(option, latest)
                    yield Disagreement(f"{setting}.{option}", ours, theirs, origin, dataset)


def _differing_options(
    asked: Component, packed: Component, as_stored: AsStored | None
) -> list[tuple[str, Any, Any]]:
    """Return (option, asked, packed) for each difference, or only for another class or model."""
    identity = ["class_path"]
    if asked.get("name") is not None:
        identity.append("name")
    found = [(key, asked.get(key), packed.get(key)) for key in identity]
    found = [(key, ours, theirs) for key, ours, theirs in found if ours != theirs]
    if found:
        return found
    if as_stored:
        asked = as_stored(asked, packed)
    found = differences(with_defaults(asked, object), with_defaults(packed, object))
    return [each for each in found if not is_within(each[0], *_NOT_COMPARED)]
