"""A recipe: everything that decides what is packed and what is learned from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from onav.spec.episode import Source
from onav.support.components import Component
from onav.support.settings import (
    Count,
    Fraction,
    NonNegative,
    PositiveFloat,
    PositiveInt,
    Settings,
    convert,
    merge,
    read_config,
)


class PackingRules(Settings, frozen=True):
    always_stored = (
        *("source", "replay", "failed", "blocked_steps", "overlong"),
        *("unknown_actions", "inserted_objects"),
    )

    source: Source = "reference_replay"
    replay: Literal["auto", "pose", "action"] = "auto"
    failed: Literal["keep", "leave-out"] = "keep"
    blocked_steps: Literal["keep", "drop"] = "keep"
    overlong: Literal["keep", "cut", "leave-out"] = "keep"
    unknown_actions: Literal["leave-out", "drop-step", "refuse"] = "leave-out"
    inserted_objects: Literal["leave-out", "keep"] = "leave-out"


class AuxiliaryWeights(Settings, frozen=True):
    view: NonNegative = 0.0
    map: NonNegative = 0.0
    categories: NonNegative = 0.0
    segmentation: NonNegative = 0.0

    @property
    def active(self) -> dict[str, float]:
        return {task: weight for task, weight in msgspec.structs.asdict(self).items() if weight}


class Augmentation(Settings, frozen=True):
    mirror: bool = False
    pose_noise: NonNegative = 0.0


class Optimizer(Settings, frozen=True):
    learning_rate: PositiveFloat = 3e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    epsilon: PositiveFloat = 1e-6
    weight_decay: NonNegative = 0.01
    clip_norm: PositiveFloat | None = 5.0
    muon: bool = False


class Schedule(Settings, frozen=True):
    epochs: PositiveFloat = 25.0
    steps: PositiveInt | None = None
    """If given, it takes the place of `epochs`."""
    warmup_steps: Count = 0
    decay: Literal["linear", "cosine", "none"] = "linear"


class Validation(Settings, frozen=True):
    scenes: Count | tuple[str, ...] = 0
    demonstrations: Count = 0
    every_steps: PositiveInt = 1000


class Checkpoints(Settings, frozen=True):
    every_steps: PositiveInt = 2500
    every_minutes: PositiveFloat = 15.0
    keep: PositiveInt = 2
    snapshot_every_steps: PositiveInt | None = None


class Wandb(Settings, frozen=True):
    mode: Literal["disabled", "online", "offline"] = "disabled"
    project: str = "onav"
    entity: str | None = None
    timeout: PositiveFloat = 60.0


class Recipe(Settings, frozen=True, kw_only=True):
    protocol: str
    encoders: dict[str, Component | None]
    sensors: dict[str, Component | None] = {}
    packing: PackingRules = PackingRules()

    policy: Component
    goal_vectors: str | None = None
    auxiliary: AuxiliaryWeights = AuxiliaryWeights()
    losses: dict[str, Component | None] = {}
    inflection_weight: PositiveFloat | Literal["auto"] = "auto"
    stop_weight: PositiveFloat | None = None

    seed: Count = 0
    batch_size: PositiveInt = 32
    window: PositiveInt | None = None
    augmentation: Augmentation = Augmentation()
    transforms: list[Component] = []
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    precision: Literal["float32", "bf16", "auto"] = "float32"
    tf32: bool = False
    validation: Validation = Validation()

    step_budget: PositiveInt = 4096
    loader_workers: Count = 1
    kernels: Literal["fast", "plain"] = "fast"
    compile: bool = False
    gpu_fused_adamw: bool = False
    checkpoints: Checkpoints = Checkpoints()
    wandb: Wandb = Wandb()
    callbacks: list[Component] = []
    loggers: list[Component] = []
    log_every_n_steps: PositiveInt = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.encoders:
            if name.rpartition("_")[2] not in ("rgb", "depth"):
                raise ValueError(
                    f"encoders.{name}: an encoder is for rgb, depth, CAMERA_rgb or CAMERA_depth. "
                    "Other streams, such as a semantic mask, come from `sensors`"
                )


FIXED_BY_PACKING = ("protocol", "encoders", "sensors", "packing")
"""Training takes these from the dataset."""
_FREE_TO_CHANGE = (
    *FIXED_BY_PACKING,
    # The vectors themselves are compared, wherever their file is.
    "goal_vectors",
    *("step_budget", "loader_workers", "compile", "gpu_fused_adamw", "checkpoints", "wandb"),
    *("kernels", "callbacks", "loggers", "log_every_n_steps"),
)


def what_is_learned(recipe: Recipe) -> dict[str, Any]:
    """The settings that affect the trained weights, and so cannot change on a resume."""
    settings = msgspec.to_builtins(recipe)
    del settings["validation"]["every_steps"]
    unused = [name for name in ("losses", "transforms") if not settings[name]]
    return {k: v for k, v in settings.items() if k not in (*_FREE_TO_CHANGE, *unused)}


def learned_by_default() -> dict[str, Any]:
    return what_is_learned(Recipe(protocol="", encoders={}, policy={}))


def load_recipe(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """A shipped recipe or a YAML file, with `overrides` such as {"policy.dropout": 0}."""
    content = read_config("recipe", name, file_settings=["protocol"])
    schedule = merge({}, overrides or {}).get("schedule")
    if isinstance(schedule, dict) and "epochs" in schedule:  # Or the recipe's steps would win.
        content = merge(content, {"schedule.steps": None})
    return convert(merge(content, overrides or {}), Recipe, name)
