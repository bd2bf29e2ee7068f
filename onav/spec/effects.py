"""Settings that would have no effect. The user's own are refused, and never ignored."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from onav.spec.recipe import FrameFormat, Recipe, Scoring
from onav.spec.rounds import ROUND_SECTIONS
from onav.spec.streams import KNOWN_GOALS
from onav.spec.written import Origin, Written, is_within, leaves
from onav.support.errors import OnavError
from onav.support.fingerprints import differences

READ_BY_PACKING = (
    *("protocol", "encoders", "frames", "sensors", "packing", "auxiliary", "losses"),
    *("backbone.mode", "backbone.streams"),
)
_BLANK = Recipe(protocol="", encoders={}, policy={}, scoring=Scoring(episodes="", scenes=""))
_DEFAULTS = dict(leaves(msgspec.to_builtins(_BLANK)))


class Idle(NamedTuple):
    """A setting, or a section, that has no effect."""

    setting: str
    reason: str
    """It follows the words "has no effect"."""
    causes: tuple[str, ...] = ()
    """These settings make it idle. One that overrides its file has switched it off."""
    default: Any = None
    """This is needed where Recipe does not know the default, as for an option of the policy."""
    is_harmless: bool = False
    """If True, a file may hold it for other runs, so that it is refused only as an option."""


def refuse_idle(written: Written, idle: Iterable[Idle]) -> None:
    """Refuse those of the `idle` settings that the user asked for."""
    faults = ""
    for each in idle:
        for origin in written.under(each.setting):
            if _was_asked_for(origin, each, written):
                faults += f"\n  {origin} has no effect {each.reason}."
    if faults:
        raise OnavError(f"Leave these settings out, or change what makes them idle:{faults}")


def _was_asked_for(origin: Origin, idle: Idle, written: Written) -> bool:
    if _is_off(origin.value):  # To switch off what does nothing asks for nothing.
        return False
    if origin.is_option:
        return True
    if idle.is_harmless or not origin.is_own or origin.is_only_spelt_out:
        return False
    if _is_default(origin.setting, origin.value, idle):
        return False
    causes = (each for cause in idle.causes for each in written.under(cause))
    return all(cause.rank <= origin.rank for cause in causes)


def _is_off(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not any(value)
    return value is None or value == 0


def _is_default(setting: str, value: Any, idle: Idle) -> bool:
    return not differences(value, _DEFAULTS.get(setting, idle.default))


def settings_without_effect(config: Mapping[str, Any], idle: Sequence[Idle]) -> dict[str, Any]:
    """Return what a run's config.yaml holds that would be refused, had a user written it."""
    found = {}
    for setting, value in leaves(config):
        is_idle = any(
            is_within(setting, each.setting) and not _is_default(setting, value, each)
            for each in idle
            if not each.is_harmless
        )
        removes_nothing = value is None and is_within(setting, "losses", "sensors")
        if is_idle or removes_nothing:
            found[setting] = value
    return found


def refuse_options_but(
    written: Written, read: Iterable[str], command: str, without: Iterable[str] = ()
) -> None:
    """Refuse the options that a command never reads. A recipe's file serves all commands.

    It reads the settings and sections in `read`, `without` some of them.
    """
    sections = tuple(read)
    unread = tuple(without)
    for option in written.options:
        if is_within(option.setting, *unread) or not is_within(option.setting, *sections):
            section = option.setting.partition(".")[0]
            reader = section if section in ROUND_SECTIONS else "train"
            raise OnavError(f"{option} is an option of `onav {reader}`, and not of `{command}`.")


def idle_in_packing(recipe: Recipe) -> Iterator[Idle]:
    """Yield the settings that packing would not read."""
    if recipe.backbone.mode == "ahead":
        yield Idle("backbone.streams", "while backbone.mode is ahead", ("backbone.mode",))
    for name, frames in recipe.frames.items():
        if frames is None:
            continue
        if name in recipe.encoders_ahead:
            reason = f"since encoders.{name} runs ahead, and takes the frames' place"
            yield Idle(f"frames.{name}", reason, ("backbone", f"encoders.{name}"))
        elif frames.lossless or not name.endswith("rgb"):
            causes = (f"frames.{name}.lossless",)
            reason = "on frames that are no JPEGs"
            yield Idle(f"frames.{name}.quality", reason, causes, FrameFormat().quality)


def idle_for_task(streams: Collection[str]) -> Iterator[Idle]:
    """Yield the encoders of other tasks' images. One recipe's file may serve all onav's tasks."""
    for name, form in KNOWN_GOALS.items():
        if form == "image" and name not in streams:
            yield Idle(f"encoders.{name}", "on a task without such goals", is_harmless=True)


def idle_in_training(recipe: Recipe) -> Iterator[Idle]:
    """Yield what the recipe alone shows to be idle. More depends on its policy and its data."""
    yield from _idle_in_learning(recipe)
    yield from _idle_in_rounds(recipe)
    yield from _idle_in_running(recipe)


def _idle_in_learning(recipe: Recipe) -> Iterator[Idle]:
    if recipe.schedule.steps:
        yield Idle("schedule.epochs", "while schedule.steps is given", ("schedule.steps",))

    mode = recipe.backbone.mode
    unused = {
        "ahead": ("learning_rate", "frozen_steps", "keep_frozen", "streams", "frames_at_once"),
        "frozen": ("learning_rate", "frozen_steps", "keep_frozen"),
        "tuned": (),
    }
    for name in unused[mode]:
        yield Idle(f"backbone.{name}", f"while backbone.mode is {mode}", ("backbone.mode",))

    if not recipe.augmentation.changes_images:
        reason = "without jitter, shift, crop or blur"
        yield Idle("augmentation.draw_per", reason, ("augmentation",))

    subset = recipe.subset
    if not (subset.fraction or subset.demonstrations or subset.steps):
        reason = "without subset.fraction, subset.demonstrations or subset.steps"
        yield Idle("subset.seed", reason, ("subset",))

    if len(recipe.dataset_weights) == 1:
        yield Idle("dataset_weights", "on one dataset")


def _idle_in_rounds(recipe: Recipe) -> Iterator[Idle]:
    if recipe.dagger.greedy:
        yield Idle("dagger.temperature", "on greedy actions", ("dagger.greedy",))
    if not recipe.dagger.expert_probability:
        reason = "while dagger.expert_probability is 0"
        yield Idle("dagger.decay", reason, ("dagger.expert_probability",))
    if recipe.reinforce.learn_from == "best":
        for name in ("clip", "horizon"):
            yield Idle(f"reinforce.{name}", "on the best rollouts", ("reinforce.learn_from",))


def _idle_in_running(recipe: Recipe) -> Iterator[Idle]:
    validates = recipe.validation.scenes or recipe.validation.demonstrations
    times_snapshots = recipe.scoring and not recipe.checkpoints.snapshot_every_steps
    if not (validates or times_snapshots):
        reason = "without validation.scenes or validation.demonstrations"
        yield Idle("validation.every_steps", reason, ("validation",))
    if recipe.scoring and not recipe.scoring.sample:
        yield Idle("scoring.temperature", "without scoring.sample", ("scoring.sample",))
    if recipe.wandb.mode == "disabled":
        for name in ("project", "entity", "timeout"):
            yield Idle(f"wandb.{name}", "while wandb.mode is disabled", is_harmless=True)
    if not recipe.cache.folder:
        yield Idle("cache.gigabytes", "without cache.folder", is_harmless=True)
