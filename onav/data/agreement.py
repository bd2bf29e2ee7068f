"""What a recipe says about packing must be true of the data, or its name would mislabel a run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from onav.formats.dataset import Dataset
from onav.formats.inputs import Inputs
from onav.spec.protocol import SMALL_CAMERA_PROTOCOL, Protocol, load_protocol
from onav.spec.recipe import FIXED_BY_PACKING, PackingRules, Recipe
from onav.spec.streams import is_frame_name
from onav.spec.written import Origin, Written, is_within
from onav.support.components import Component, with_defaults
from onav.support.errors import OnavError
from onav.support.fingerprints import differences
from onav.support.settings import shipped_folder

_GIVING_WAY = {
    "tiny-": FIXED_BY_PACKING,
    "frames": FIXED_BY_PACKING,
    "hm3d-pirlnav": ("protocol", "frames"),
    "hm3d-spoc": ("protocol", "frames"),
}
"""The shipped recipes that are meant for any dataset, or any frames, by how their names begin."""
_NOT_COMPARED = ("weights", "architecture")
AsStored = Callable[[Component, Component], Component]
"""From an encoder's options and the stored ones, to the former as they would be stored."""


class Disagreement(NamedTuple):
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
        raise OnavError(
            "The recipe disagrees with how the data was made. Run `onav pack` or `onav encode` "
            "with this recipe, or set these as the data has them, in the recipe or as options:"
            + "".join(f"\n  {each}" for each in found)
        )


def _is_imported(inputs: Inputs) -> bool:
    """Return True for features that another trainer made, which no shipped recipe describes."""
    known = {*inputs.encoders, *inputs.frames}
    return inputs.assumed or any(
        name not in known for name in filter(is_frame_name, inputs.streams)
    )


def rules_of(dataset: Dataset) -> dict[str, str]:
    """Return the rules that it is known to be packed by. A robot's recordings record only one."""
    removed = dataset.manifest.inputs.blocked_steps_removed
    recorded = dataset.manifest.made_by.get("rules")
    if recorded is None:
        return {"blocked_steps": "drop" if removed else "keep"}
    return msgspec.structs.asdict(msgspec.convert(recorded, PackingRules))


def common_rules(datasets: Sequence[Dataset]) -> dict[str, str]:
    """Return the rules that none of the datasets is known to differ in."""
    known = [rules_of(dataset) for dataset in datasets]
    return {
        rule: value
        for rule, value in known[0].items()
        if all(rules.get(rule, value) == value for rules in known)
    }


def _obeys(dataset: Dataset, rule: str, asked: str) -> bool:
    """Return True if it was packed by that rule, or its index shows that it might have been."""
    packed = rules_of(dataset).get(rule)
    if rule == "overlong":
        packed = packed or "keep"
    if packed in (None, asked):
        return True
    if rule == "failed" and asked != "keep":
        return not any(entry.success is False for entry in dataset.entries)
    if rule == "overlong" and packed == "keep":
        most = dataset.manifest.inputs.protocol.max_steps
        return all(entry.steps <= most for entry in dataset.entries)
    return False


def _shipped_name_of(protocol: Protocol) -> str | None:
    names = sorted(path.stem for path in (shipped_folder("configs") / "protocols").glob("*.yaml"))
    return next((name for name in names if load_protocol(name) == protocol), None)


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

    def claims(self, setting: str) -> list[Origin]:
        """Return what the recipe says there, but for what a shipped recipe leaves to the data."""
        gives_way = is_within(setting, *self._giving_way)
        return [each for each in self._written.under(setting) if each.is_own or not gives_way]

    def protocol(self) -> Iterator[Disagreement]:
        """One dataset must have it. Any others are of further tasks, with the same body."""
        for origin in self.claims("protocol"):
            asked = load_protocol(self._recipe.protocol)
            same_task = [d for d in self._datasets if d.manifest.inputs.protocol.task == asked.task]
            is_for_houses = self._recipe.protocol.startswith(("houses-", SMALL_CAMERA_PROTOCOL))
            if is_for_houses and not origin.is_own and not same_task:
                return  # A recipe for generated houses serves all their tasks.
            dataset = (same_task or self._datasets)[0]
            packed = dataset.manifest.inputs.protocol
            found = differences(asked, packed)
            if found and (shipped := _shipped_name_of(packed)):
                yield Disagreement("protocol", self._recipe.protocol, shipped, origin, dataset)
            for name, ours, theirs in found:
                yield Disagreement(f"protocol.{name}", ours, theirs, origin, dataset)

    def rules(self, but: Sequence[str] = ()) -> Iterator[Disagreement]:
        """A rule that takes out failures or long demonstrations must hold of every dataset.

        Any other need hold only of one, so that datasets of different kinds can be mixed.
        """
        for origin in self.claims("packing"):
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
        inputs = dataset.manifest.inputs
        for name, asked in self._recipe.frames.items():
            claims = self.claims(f"frames.{name}")
            packed = inputs.frames.get(name)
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
        """Compare those that run ahead. `inputs` are the datasets' together."""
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
            claims = {
                each.setting.removeprefix(f"{setting}."): each for each in self.claims(setting)
            }
            is_own = any(each.is_own for each in claims.values())
            if not component or not claims or not (is_own or name in read):
                continue
            dataset = next(
                (d for d in self._datasets if name in d.manifest.inputs.streams), self._datasets[0]
            )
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
    """Of two classes or two models, only their names can be compared."""
    identities = [
        {key: each.get(key) for key in ("class_path", "name")} for each in (asked, packed)
    ]
    if asked.get("name") is None:
        del identities[0]["name"], identities[1]["name"]
    if found := differences(*identities):
        return found
    if as_stored:
        asked = as_stored(asked, packed)
    spelt_out = [with_defaults(each, object) for each in (asked, packed)]
    return [each for each in differences(*spelt_out) if not is_within(each[0], *_NOT_COMPARED)]
