"""No setting of a recipe is ignored: a change gives another result, or else it is refused."""

import hashlib
import itertools
import random
from pathlib import Path

import msgspec
import pytest
import torch
import yaml
from torch import nn

import onav
from onav.encoders import Encoder
from onav.policies.options import spelt_out
from onav.policies.saved import load_policy
from onav.spec.recipe import FIXED_BY_PACKING, Recipe, load_recipe
from onav.spec.written import is_within, leaves
from tests.helpers import FLAT_DEMOS, FLAT_EPISODES, HERE, ROOT, SCENES, read_gz, write_gz

NEVER_AFFECT_RESULTS = (
    *("step_budget", "loader_workers", "cache", "kernels", "compile", "cuda_graphs"),
    *("packed_attention", "gpu_fused_adamw", "checkpoints", "scoring", "wandb", "callbacks"),
    *("loggers", "log_every_n_steps", "validation.every_steps", "backbone.frames_at_once"),
    *("tf32", "dagger.lanes", "reinforce.lanes", "profile_steps"),
)
"""But for rounding and the random numbers that are drawn. The manual lists each as such."""

OTHER_VALUES = {
    "protocol": ["longer.yaml"],
    "encoders.rgb.class_path": [f"{__name__}.Convolutions"],
    "encoders.depth.class_path": [f"{__name__}.Convolutions"],
    "frames": [{"semantic": {"lossless": True}}],
    "frames.rgb.width": [24, 32],
    "frames.rgb.height": [20, 24],
    "sensors": [{"mask": {"class_path": "onav.GoalMask"}}],
    "losses": [{"height": {"class_path": f"{__name__}.Progress"}}],
    "transforms": [[{"class_path": "onav.data.transforms.PoseNoise", "deviation": 1}]],
    "hindsight": [{"when": "always"}],
    "hindsight.goal": ["frame"],
    "hindsight.when": ["needed"],
    "hindsight.farthest": [1],
    "policy.action_head.class_path": ["onav.policies.FlowHead"],
    "goal_vectors": ["vectors.json"],
    "inflection_weight": [2, 5],
    "stop_weight": [0.2, 7],
    "window": [3, 4],
    "precision": ["bf16"],
    "dataset_weights": [[1, 9], [9, 1]],
    "policy.class_path": ["onav.policies.LSTM"],
    "policy.inputs": [["rgb", "goal"], ["rgb", "gps"]],
    "policy.frame_channels": [[4], [4, 8]],
    "policy.join": ["sum"],
    "policy.step_embedding": ["learned"],
    "policy.action_head": ["mlp"],
    "policy.cell_tokens": ["learned"],
    "policy.heads": [1, 4],
    "backbone.mode": ["frozen"],
    "backbone.streams": [["depth"]],
    "backbone.learning_rate": [0.03, 0.1],
    "backbone.keep_frozen": [["first.*"]],
    "augmentation.jitter": [[0.5, 0, 0, 0], [0, 0, 0.5, 0.1]],
    "augmentation.blur": [2],
    "optimizer.betas": [[0.5, 0.98], [0.9, 0.5]],
    "optimizer.clip_norm": [0.001],
    "optimizer.learning_rates": [{"head": 0.1}],
    "schedule.steps": [2, 5],
    "validation.scenes": [1],
    "subset.fraction": [0.5],
    "subset.demonstrations": [2, 3],
    "subset.steps": [20],
    "subset.scenes": [["flat"]],
    "subset.without_scenes": [["flat"]],
    "subset.goals": [["chair"]],
    "subset.without_goals": [["chair"]],
    "dagger.episodes": [1],
    "dagger.expert": ["frontier"],
    "dagger.temperature": [0.01],
    "dagger.decay": [0],
    "dagger.takeover": [1],
    "reinforce.horizon": [None],
    "reinforce.episodes": [1],
    "reinforce.reward": [{"steps": 1}],
    "reinforce.clip": [0.001],
    "reinforce.learning_rate": [0.1],
}
"""Where the type does not suggest one."""


class Convolutions(Encoder):
    def __init__(self, sensor, camera):
        super().__init__(sensor, camera)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.first = nn.LazyConv2d(2, 8, 8)
            self.first(torch.zeros(1, 3 if sensor == "rgb" else 1, 8, 8))
            self.second = nn.Linear(2, 2)

    def forward(self, batch):
        images = batch.float().reshape(*batch.shape[:3], -1).permute(0, 3, 1, 2)
        return self.second(self.first(images / 100).mean((2, 3)))


class Progress(onav.policies.Loss):
    stream = onav.Stream("float32", ())

    def target(self, state):
        return state.step

    def build(self, policy):
        self.head = nn.Linear(policy.width, 1)

    def forward(self, features, target):
        return (self.head(features)[:, 0] - target).square()


SMALL = {"class_path": "onav.encoders.SmallFrames", "width": 16, "height": 12}
WIDTHS = {"width": 16, "layers": 1, "rgb_width": 16, "depth_width": 8, "dropout": 0.1}
ATTENTION = {"heads": 2, "feedforward": 16}
PLAIN = {
    "protocol": "short.yaml",
    "encoders": {"rgb": SMALL, "depth": SMALL},
    "packing": {"overlong": "cut"},
    "policy": {"class_path": "onav.policies.GRU", **WIDTHS},
    "batch_size": 3,
    "optimizer": {"learning_rate": 0.01},
    "schedule": {"epochs": 1},
}
ON_FRAMES = PLAIN | {
    "encoders": {name: {"class_path": f"{__name__}.Convolutions"} for name in ("rgb", "depth")},
    "frames": {"rgb": {"width": 16, "height": 12}, "depth": {"width": 16, "height": 12}},
    "backbone": {"mode": "tuned", "streams": ["rgb", "depth"]},
    "augmentation": {"shift": 0.2},
    "subset": {"demonstrations": 4},
    "schedule": {"steps": 3},
}
RECIPES = {
    "plain": PLAIN,
    "on frames": ON_FRAMES,
    "transformer": PLAIN
    | {"policy": {"class_path": "onav.policies.Transformer", **WIDTHS, **ATTENTION}},
    "rim": PLAIN
    | {"policy": {"class_path": "onav.policies.RIM", **WIDTHS, **ATTENTION}, "window": 6},
    "waypoints": PLAIN
    | {
        "policy": PLAIN["policy"] | {"action_head": {"class_path": "onav.policies.WaypointHead"}},
        "hindsight": {"when": "always", "hidden": 0.9},
    },
    "dagger": PLAIN | {"dagger": {"rounds": 2, "episodes": 2, "expert": "shortest-path"}},
    "reinforce": PLAIN
    | {
        "reinforce": {"rounds": 1, "episodes": 2, "reward": "soft_spl"},
        "subset": {"without_goals": ["sofa", "toilet"]},
    },
}
TARGETS = {
    "auxiliary": {"view": 1, "map": 1, "categories": 1, "segmentation": 1},
    "losses": OTHER_VALUES["losses"][0],
}


def other_value(setting, value, kind, chance):
    if setting in OTHER_VALUES:
        return chance.choice(OTHER_VALUES[setting])
    if isinstance(value, bool):
        return not value
    if isinstance(kind, msgspec.inspect.LiteralType):
        return chance.choice([each for each in kind.values if each != value])
    if isinstance(value, int):
        return value + chance.choice([1, 2]) if value < 4 else value + 4
    assert isinstance(value, float), f"Give {setting} another value in OTHER_VALUES."
    return round(chance.uniform(0.3, 0.5), 2) * (value or 1)


def type_of(setting):
    kind = msgspec.inspect.type_info(Recipe)
    for name in setting.split("."):
        kind = next((each.type for each in getattr(kind, "fields", ()) if each.name == name), None)
    return kind


def changes_of(recipe, sections=None, but=()):
    """Each leaf of the recipe, with all defaults spelt out, and another value for it."""
    whole = msgspec.to_builtins(load_recipe(recipe))
    whole["policy"] = spelt_out(whole["policy"])
    for section in sections or ():  # One that was renamed would otherwise go untried.
        assert any(is_within(setting, section) for setting, _ in leaves(whole)), section
    for setting, value in leaves(whole):
        is_chosen = sections is None or is_within(setting, *sections)
        if is_chosen and not is_within(setting, *NEVER_AFFECT_RESULTS, *but):
            yield setting, other_value(setting, value, type_of(setting), random.Random(setting))


def demonstrations():
    """Each of packing's rules has one to act on."""
    content = read_gz(FLAT_DEMOS)
    first = content["episodes"][0]

    def played(name, *actions):
        replay = [{"action": action} for action in ("STOP", *actions)]
        return first | {"episode_id": name, "reference_replay": replay}

    content["episodes"] = [
        *content["episodes"][:4],
        played("gives up", "TURN_LEFT", "TURN_LEFT", "STOP"),
        played("walks into a wall", *["TURN_LEFT"] * 3, *["MOVE_FORWARD"] * 30),
        played("steps back", "TURN_LEFT", "MOVE_BACKWARD", "TURN_LEFT"),
        played("scripted", "TURN_RIGHT", "STOP") | {"onav_scripted": True},
        played("inserts", "TURN_RIGHT", "TURN_RIGHT") | {"is_thda": True},
    ]
    return content


@pytest.fixture(scope="module")
def folder(once):
    def make(folder):
        write_gz(folder / "demos.json.gz", demonstrations())
        for name, steps in (("short", 12), ("longer", 14)):
            (folder / f"{name}.yaml").write_text(f"base: hm3d-small\nmax_steps: {steps}")
        for name, recipe in RECIPES.items():
            (folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
        goals = read_gz(FLAT_DEMOS)["category_to_task_category_id"]
        (folder / "vectors.json").write_bytes(msgspec.json.encode({g: [len(g), 1] for g in goals}))

    return once("every setting", make)


@pytest.fixture(scope="module")
def datasets(once, folder, houses, demos):
    def make(out):
        for name, more in (("plain", TARGETS), ("on frames", {})):
            options = {"config": folder / f"{name}.yaml", "overrides": more, "runtime": HERE}
            onav.pack(folder / "demos.json.gz", SCENES, out / name / "flat", **options)
            onav.pack(demos, houses / "scenes", out / name / "houses", limit=2, **options)

    return once("every setting's data", make)


def outcomes(folder, name, command, scratch, **chosen):
    """Run the command on a user's recipe that changes one leaf, for each leaf in turn."""
    numbers = itertools.count()

    def result(change):
        number = next(numbers)
        recipe = scratch / f"{number}.yaml"
        recipe.write_text(yaml.safe_dump({"base": str(folder / f"{name}.yaml"), **change}))
        load_recipe(recipe)
        return command(recipe, scratch / str(number))

    unchanged = result({})
    assert result({}) == unchanged, "the command is not repeatable, so any change would pass"
    found = {}
    for setting, value in changes_of(folder / f"{name}.yaml", **chosen):
        try:
            is_same = result({setting: value}) == unchanged
            found[setting] = "ignored" if is_same else "another result"
        except onav.OnavError as refusal:
            found[setting] = f"refused: {refusal}"
    return found


def weights_of(policy):
    weights = load_policy(policy).weights
    return {name: hashlib.sha256(each.numpy().tobytes()).digest() for name, each in weights.items()}


def assert_only_these_are_refused(found, refusals):
    """Refusals are named, so that no leaf passes because its other value was unusable."""
    assert found
    for setting, outcome in found.items():
        expected = next((why for s, why in refusals.items() if is_within(setting, s)), None)
        if expected:
            assert outcome.startswith("refused") and expected in outcome, (setting, outcome)
        else:
            assert outcome == "another result", (setting, outcome)


DISAGREES = "disagrees with how the data was made"
IDLE = "has no effect"
NO_TEXT = "needs data with a pooled text encoder"
TRAINING = {
    "plain": (
        {"but": ("dagger", "reinforce", "actions", "backbone.mode")},
        {
            **dict.fromkeys(FIXED_BY_PACKING, DISAGREES),
            **dict.fromkeys(("backbone", "subset.seed", "augmentation.draw_per"), IDLE),
            "augmentation.text_noise": NO_TEXT,
        },
    ),
    "on frames": (
        {"sections": ("backbone", "augmentation", "frames", "subset.seed", "schedule")},
        {"frames": DISAGREES, "backbone.streams": DISAGREES, "augmentation.text_noise": NO_TEXT},
    ),
    "waypoints": ({"sections": ("hindsight", "policy.action_head")}, {}),
    "transformer": ({"sections": ("policy.heads", "policy.feedforward", "policy.recency")}, {}),
    "rim": (
        {"sections": ("policy",), "but": tuple(f"policy.{name}" for name in WIDTHS)},
        {"policy.cell_positions": "needs policy.cell_positions"},
    ),
}


@pytest.mark.parametrize("name", TRAINING)
def test_training_heeds_or_refuses_each_setting(name, folder, datasets, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    data = sorted((datasets / ("on frames" if name == "on frames" else "plain")).iterdir())

    def train(recipe, out):
        return weights_of(onav.train(recipe, data, out, devices=1))

    chosen, refusals = TRAINING[name]
    assert_only_these_are_refused(outcomes(folder, name, train, tmp_path, **chosen), refusals)


@pytest.mark.parametrize("name", ["plain", "on frames"])
def test_packing_heeds_or_refuses_each_of_its_settings(name, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)

    def pack(recipe, out):
        onav.pack("demos.json.gz", SCENES, out, config=recipe, runtime=HERE)
        return [shard.read_bytes() for shard in sorted(out.glob("shards/*"))]

    sections = FIXED_BY_PACKING if name == "plain" else ["frames"]
    found = outcomes(folder, name, pack, tmp_path, sections=sections)
    assert_only_these_are_refused(
        found, {"packing.source": "has a shortest_paths", "frames.depth.quality": IDLE}
    )


def test_dagger_heeds_each_of_its_settings(folder, datasets, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)

    def run(recipe, out):
        where = (datasets / "plain" / "flat", FLAT_EPISODES, SCENES, out)
        return weights_of(onav.run_dagger(recipe, *where, devices=1, runtime=HERE)["policy"])

    found = outcomes(folder, "dagger", run, tmp_path, sections=["dagger"])
    assert_only_these_are_refused(found, {})


def test_reinforce_heeds_each_of_its_settings(folder, datasets, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    cloned = onav.train("plain.yaml", datasets / "plain" / "flat", tmp_path / "cloned", devices=1)

    def run(recipe, out):
        where = (cloned, FLAT_EPISODES, SCENES, out)
        return weights_of(onav.reinforce(recipe, *where, devices=1, runtime=HERE)["policy"])

    found = outcomes(folder, "reinforce", run, tmp_path, sections=["reinforce"])
    assert_only_these_are_refused(found, {})


def test_the_manual_lists_the_settings_that_never_affect_results():
    running = Path(ROOT, "docs", "recipes.md").read_text().partition("## Running")[2]
    assert [each for each in NEVER_AFFECT_RESULTS if f"`{each}`" not in running] == []
