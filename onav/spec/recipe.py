"""A recipe: everything that decides what is packed and what is learned from it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from onav.spec.episode import Source
from onav.spec.goal_names import goal_key
from onav.spec.protocol import Camera
from onav.spec.rounds import Dagger, Reinforce
from onav.spec.streams import KNOWN_GOALS, Stream, goal_streams, is_frame_name
from onav.spec.written import Written, read_layers
from onav.support import limits
from onav.support.components import Component
from onav.support.errors import OnavError, did_you_mean
from onav.support.files import local_path
from onav.support.settings import (
    Count,
    Fraction,
    NonNegative,
    PositiveFloat,
    PositiveInt,
    Settings,
    convert,
)

UpToHalf = Annotated[float, msgspec.Meta(ge=0, le=0.5)]
_WHAT_HAS_AN_ENCODER = (
    "an encoder is for rgb, depth, CAMERA_rgb or CAMERA_depth, or for a stream that shows the "
    "task's goal as an image or as text. Other streams, such as a semantic mask, come from "
    "`sensors`"
)


class PackingRules(Settings, frozen=True):
    """Which demonstrations and steps are packed, and how they are replayed."""

    always_stored = (
        *("source", "replay", "failed", "blocked_steps", "overlong"),
        *("unknown_actions", "inserted_objects"),
    )

    source: Source = "reference_replay"
    replay: Literal["auto", "pose", "action"] = "auto"
    failed: Literal["auto", "keep", "leave-out"] = "auto"
    blocked_steps: Literal["keep", "drop"] = "keep"
    overlong: Literal["keep", "cut", "leave-out"] = "keep"
    unknown_actions: Literal["leave-out", "drop-step", "refuse"] = "leave-out"
    inserted_objects: Literal["leave-out", "keep"] = "leave-out"


class AuxiliaryWeights(Settings, frozen=True):
    """The weight of each of onav's own auxiliary losses."""

    view: NonNegative = 0.0
    map: NonNegative = 0.0
    categories: NonNegative = 0.0
    segmentation: NonNegative = 0.0

    @property
    def active(self) -> dict[str, float]:
        return {task: weight for task, weight in msgspec.structs.asdict(self).items() if weight}


class FrameFormat(Settings, frozen=True):
    """How one sensor's frames are stored."""

    always_stored = ("width", "height", "lossless", "quality")

    width: PositiveInt | None = None
    height: PositiveInt | None = None
    lossless: bool = False
    quality: Annotated[int, msgspec.Meta(ge=1, le=100)] = 75
    """Only JPEGs have a quality."""

    def for_camera(self, camera: Camera) -> "FrameFormat":
        """Spell out the size. A side that is not given keeps the camera's proportions."""
        aspect = camera.width / camera.height
        width = self.width or max(1, round((self.height or camera.height) * aspect))
        height = self.height or max(1, round(width / aspect))
        return msgspec.structs.replace(self, width=width, height=height)


class BackboneSettings(Settings, frozen=True):
    """Whether encoders run ahead of training or inside the policy, and how they are tuned."""

    mode: Literal["ahead", "frozen", "tuned"] = "ahead"
    streams: tuple[str, ...] | None = None
    """`mode` applies to the encoders of these streams, or by default to those of colour frames."""
    learning_rate: PositiveFloat | None = None
    frozen_steps: Count = 0
    keep_frozen: tuple[str, ...] = ()
    frames_at_once: PositiveInt = 64


class Augmentation(Settings, frozen=True):
    """The random changes that training makes to demonstrations."""

    mirror: bool = False
    pose_noise: NonNegative = 0.0
    text_noise: NonNegative = 0.0
    jitter: tuple[Fraction, Fraction, Fraction, UpToHalf] = (0.0, 0.0, 0.0, 0.0)
    """These are for brightness, contrast, saturation and hue."""
    shift: UpToHalf = 0.0
    crop: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    blur: NonNegative = 0.0
    draw_per: Literal["demonstration", "step"] = "demonstration"

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.FRAME_SIDE.check(self.blur, "augmentation.blur")

    @property
    def moves_pixels(self) -> bool:
        return self.shift > 0 or self.crop < 1

    @property
    def changes_images(self) -> bool:
        return self.moves_pixels or any(self.jitter) or self.blur > 0


class Hindsight(Settings, frozen=True):
    """How later positions or frames of a demonstration become its goals."""

    goal: Literal["position", "frame"] = "position"
    farthest: PositiveInt = 20
    """A goal lies from 1 to so many waypoints ahead."""
    hidden: Fraction = 0.5
    """This share of the demonstrations is shown without goals, so that the policy also explores."""
    when: Literal["needed", "always"] = "needed"
    """It is needed if the data has no goals that the policy can read."""

    def never_hidden(self) -> "Hindsight":
        """Return the settings of validation, which scores the way to a goal."""
        return msgspec.structs.replace(self, hidden=0.0)


class Optimizer(Settings, frozen=True):
    """The settings of AdamW, and of Muon beside it."""

    learning_rate: PositiveFloat = 3e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    epsilon: PositiveFloat = 1e-6
    weight_decay: NonNegative = 0.01
    clip_norm: PositiveFloat | None = 5.0
    muon: bool = False
    learning_rates: dict[str, PositiveFloat] = {}
    """Any of the policy's parameter groups can have a rate here, in place of `learning_rate`."""


class Schedule(Settings, frozen=True):
    """How long training lasts, and how the learning rate changes meanwhile."""

    epochs: PositiveFloat = 25.0
    steps: PositiveInt | None = None
    """If given, it takes the place of `epochs`."""
    warmup_steps: Count = 0
    decay: Literal["linear", "cosine", "none"] = "linear"


class Validation(Settings, frozen=True):
    """What is held out of training, and how often it is scored."""

    scenes: Count | tuple[str, ...] = 0
    demonstrations: Count = 0
    every_steps: PositiveInt = 1000


class Subset(Settings, frozen=True):
    """Which demonstrations to train on."""

    fraction: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    demonstrations: PositiveInt | None = None
    steps: PositiveInt | None = None
    seed: Count = 0
    scenes: tuple[str, ...] | None = None
    without_scenes: tuple[str, ...] = ()
    goals: tuple[str, ...] | None = None
    without_goals: tuple[str, ...] = ()
    only_successful: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = [size for size in (self.fraction, self.demonstrations, self.steps) if size]
        if len(sizes) > 1:
            raise ValueError("give only one of fraction, demonstrations and steps")

    def has_scene(self, name: str) -> bool:
        return (self.scenes is None or name in self.scenes) and name not in self.without_scenes

    def has_goal(self, name: str) -> bool:
        is_wanted = self.goals is None or goal_key(name) in map(goal_key, self.goals)
        return is_wanted and goal_key(name) not in map(goal_key, self.without_goals)


class Scoring(Settings, frozen=True, kw_only=True):
    """The options of the `onav eval --snapshots` that runs beside training."""

    episodes: str
    scenes: str
    objects: str | None = None
    limit: PositiveInt | None = None
    best_by: Literal["success", "spl"] = "success"
    sample: bool | None = None
    temperature: PositiveFloat | None = None
    mask_blocked: bool | None = None
    lanes: PositiveInt | None = None
    sim: Literal["habitat", "builtin"] = "habitat"
    habitat_python: str | None = None
    workers: Count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.LANES.check(self.lanes or 0, "scoring.lanes")
        limits.WORKERS.check(self.workers, "scoring.workers")


class Checkpoints(Settings, frozen=True):
    """How often a run is saved, and how many checkpoints are kept."""

    every_steps: PositiveInt = 2500
    every_minutes: PositiveFloat = 15.0
    keep: PositiveInt = 2
    snapshot_every_steps: PositiveInt | None = None


class Wandb(Settings, frozen=True):
    """Where a run logs to Weights & Biases."""

    mode: Literal["disabled", "online", "offline"] = "disabled"
    project: str = "onav"
    entity: str | None = None
    timeout: PositiveFloat = 60.0


class Cache(Settings, frozen=True):
    """The local copy of datasets that are read from a URL."""

    folder: str | None = None
    gigabytes: PositiveFloat = 50.0

    def __post_init__(self) -> None:
        super().__post_init__()
        local_path(self.folder or ".")  # A URL could carry credentials into the run's config.


class Recipe(Settings, frozen=True, kw_only=True):
    """The settings of packing, then those of what is learned, and then those of how it is run."""

    protocol: str
    encoders: dict[str, Component | None]
    frames: dict[str, FrameFormat | None] = {}
    sensors: dict[str, Component | None] = {}
    packing: PackingRules = PackingRules()

    policy: Component
    backbone: BackboneSettings = BackboneSettings()
    goal_vectors: str | None = None
    auxiliary: AuxiliaryWeights = AuxiliaryWeights()
    losses: dict[str, Component | None] = {}
    inflection_weight: PositiveFloat | Literal["auto"] = "auto"
    stop_weight: PositiveFloat | None = None
    learn_failed_stops: bool = False
    actions: Literal["demonstrated", "all"] = "demonstrated"
    hindsight: Hindsight | None = None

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
    subset: Subset = Subset()
    dataset_weights: tuple[PositiveFloat, ...] = ()
    dagger: Dagger = Dagger()
    reinforce: Reinforce = Reinforce()

    step_budget: PositiveInt = 4096
    loader_workers: Count = 1
    cache: Cache = Cache()
    kernels: Literal["fast", "plain"] = "fast"
    compile: bool = False
    gpu_fused_adamw: bool = True
    cuda_graphs: bool | Literal["auto"] = "auto"
    packed_attention: bool = False
    checkpoints: Checkpoints = Checkpoints()
    scoring: Scoring | None = None
    wandb: Wandb = Wandb()
    callbacks: list[Component] = []
    loggers: list[Component] = []
    log_every_n_steps: PositiveInt = 1
    profile_steps: Annotated[int, msgspec.Meta(ge=0, le=100)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.WORKERS.check(self.loader_workers, "loader_workers")
        limits.BATCH.check(self.batch_size, "batch_size")
        for name in self.encoders:
            if name.rpartition("_")[2] == "semantic":
                raise ValueError(f"encoders.{name}: {_WHAT_HAS_AN_ENCODER}")
        for name in self.frames:
            if not is_frame_name(name):
                raise ValueError(
                    f"frames.{name}: name rgb, depth or semantic, or CAMERA_rgb and so on"
                )
        for name in self.backbone.streams or ():
            if not self.encoders.get(name):
                raise ValueError(f"backbone.streams has {name}, and encoders does not")
            if not is_frame_name(name):
                raise ValueError(f"backbone.streams has {name}, but goals are always encoded ahead")
        if self.backbone.mode != "ahead" and not self.encoders_inside:
            raise ValueError(f"backbone.mode is {self.backbone.mode}, and no encoder is named")

    def steps_for(self, demonstrations: int) -> int:
        """Return the length of the schedule, for an epoch of so many demonstrations."""
        per_epoch = math.ceil(demonstrations / self.batch_size)
        return self.schedule.steps or math.ceil(self.schedule.epochs * per_epoch)

    @property
    def snapshot_every_steps(self) -> int | None:
        """Return the steps between snapshots. A scorer gets one at each validation by default."""
        if self.scoring and not self.checkpoints.snapshot_every_steps:
            return self.validation.every_steps
        return self.checkpoints.snapshot_every_steps

    @property
    def _frame_encoders(self) -> dict[str, Component]:
        return {name: each for name, each in self.encoders.items() if each and is_frame_name(name)}

    @property
    def encoders_inside(self) -> dict[str, Component]:
        """Return the encoders that run inside the policy, on stored frames."""
        if self.backbone.mode == "ahead":
            return {}
        names = self.backbone.streams or [name for name in self.encoders if name.endswith("rgb")]
        return {name: each for name, each in self._frame_encoders.items() if name in names}

    @property
    def encoders_ahead(self) -> dict[str, Component]:
        """Return the encoders of frames whose output is stored."""
        inside = self.encoders_inside
        return {name: each for name, each in self._frame_encoders.items() if name not in inside}

    def goal_encoders(self, streams: Mapping[str, Stream]) -> dict[str, Component]:
        """Return the encoder of each of a task's `streams` that shows the goal and has one.

        By default, a colour image goes through the encoder that colour frames go through.
        """
        self.refuse_unknown_encoders(streams)
        chosen: dict[str, Component | None] = {}
        for name in goal_streams(streams):
            if name in self.encoders:
                chosen[name] = self.encoders[name]
            elif streams[name].goal == "image" and streams[name].kind == "color":
                chosen[name] = self.encoders_ahead.get("rgb")
        return {name: each for name, each in chosen.items() if each}

    def refuse_unknown_encoders(self, streams: Mapping[str, Stream]) -> None:
        """Refuse an encoder that is for no frame, and for no image or text of a goal in `streams`.

        The goals of onav's own tasks pass too, so that one recipe can serve them all.
        """
        forms = KNOWN_GOALS | {name: streams[name].goal for name in goal_streams(streams)}
        goals = [name for name, form in forms.items() if form != "point"]
        for name in self.encoders:
            if not is_frame_name(name) and name not in goals:
                hint = did_you_mean(name, ["rgb", "depth", *goals])
                raise OnavError(f"encoders.{name}: {_WHAT_HAS_AN_ENCODER}. {hint}")

    @property
    def stored_frames(self) -> dict[str, FrameFormat]:
        """Return the frames that are stored. An encoder that runs ahead takes its frames' place."""
        wanted = dict.fromkeys(self.encoders_inside, FrameFormat())
        wanted |= {name: each for name, each in self.frames.items() if each}
        return {name: each for name, each in wanted.items() if name not in self.encoders_ahead}


FIXED_BY_PACKING = ("protocol", "encoders", "frames", "sensors", "packing")
"""Training takes these from the dataset."""


def read_recipe(
    name: str | Path, overrides: Mapping[str, Any] | None = None
) -> tuple[Recipe, Written]:
    """Return what `load_recipe` does, and who wrote each of its settings."""
    content, written = read_layers(name, overrides or {})
    return convert(content, Recipe, name), written


def load_recipe(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a shipped recipe or a YAML file, with `overrides` such as {"policy.dropout": 0}."""
    return read_recipe(name, overrides)[0]
