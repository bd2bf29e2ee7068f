"""Nothing that is written in YAML, in a file or on the command line, is misread or dropped."""

import pytest
import yaml

from onav import OnavError
from onav.spec.protocol import load_protocol
from onav.spec.recipe import load_recipe
from onav.support.settings import merge
from onav.support.yaml_text import as_yaml, parse_yaml

GRU = "onav.policies.GRU"
LSTM = "onav.policies.LSTM"
NAMES = ["00700", "00800", "1:30", "2024-01-31", "309e4631177", "="]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="r.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def test_names_that_yaml_1_1_takes_for_numbers_or_dates_stay_names(saved):
    recipe = load_recipe(saved(f"base: tiny-gru\nsubset: {{scenes: [{', '.join(NAMES)}]}}"))
    assert list(recipe.subset.scenes) == NAMES


def test_numbers_and_switches_are_still_read():
    text = "[3e-4, 1.5E+3, -.5, 2., 1_000, -7, 0, 0x10, .inf, off, Yes, null, ~]"
    expected = [3e-4, 1500.0, -0.5, 2.0, 1000, -7, 0, 16, float("inf"), False, True, None, None]
    assert list(map(repr, parse_yaml(text, "test"))) == list(map(repr, expected))


def test_what_onav_writes_reads_back_under_either_yaml():
    content = {"names": [*NAMES, "1e5", "no", "12", "null"], "rate": 1e-8, "on": {0: None}}
    assert parse_yaml(as_yaml(content), "test") == content == yaml.safe_load(as_yaml(content))


def test_a_camera_may_be_named_on(saved):
    protocol = load_protocol(saved("base: hm3d-small\ncameras: {on: {}, no: {}}"))
    assert list(protocol.cameras) == ["on", "no"]


def test_anchors_and_an_empty_last_document_are_fine(saved):
    text = "---\nbase: tiny-gru\nframes:\n  rgb: &a {width: 8, quality: 9}\n"
    text += "  depth: &b {<<: *a, width: 4}\n  semantic: {<<: *b}\n---\n"
    frames = load_recipe(saved(text)).frames
    assert [(each.width, each.quality) for each in frames.values()] == [(8, 9), (4, 9), (4, 9)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("batch_size: 010", "batch_size.* no unit or leading zero"),
        ("checkpoints: {every_minutes: 1:30}", "every_minutes.* Write a number"),
        ("validation: {scenes: 00700}", "validation.scenes"),
        ("subset: {scenes: [1e5]}", r"scenes\[0\].* Put quotes"),
        ("subset: {goals: [no]}", r"goals\[0\].* Put quotes"),
        ("dataset_weights: [1, .inf]", "finite"),
        ("seed: 1\n---\nseed: 2", "line 4.* a second document"),
        ("policy.width: 8\npolicy: {width: 16}", "policy.width is set twice"),
        ("encoders: {rgb: null}\nencoders.rgb.width: 8", "encoders.rgb is set twice"),
        ("encoders:\n  rgb:\n    # width: 8", "line 3.* rgb has no value"),
        ("seed:\xa01\nwindow: 9", "no-break spaces"),
        ("policy: {width:8}", "width:8 has no value"),
    ],
)
def test_what_could_be_misread_is_refused(text, complaint, saved):
    with pytest.raises(OnavError, match=complaint):
        load_recipe(saved(f"base: tiny-gru\n{text}"))


@pytest.mark.parametrize(
    ("value", "complaint"),
    [("", "is empty"), ("#7", "only a comment"), ("lab #7", "would be lost")],
)
def test_a_value_on_the_command_line_is_not_cut(value, complaint, cli):
    options = ("--config", "tiny-gru", "--data", "shards", "--out", "run")
    status, _, said = cli("train", *options, "--wandb.entity", value)
    assert status == 1 and "--wandb.entity" in said and complaint in said


def test_a_dotted_key_of_a_base_gives_way_like_any_other(saved):
    saved("base: tiny-gru\npolicy: {layers: 3}\npolicy.width: 8", "lab.yaml")
    policy = load_recipe(saved("base: lab.yaml\npolicy: {width: 16}")).policy
    assert (policy["width"], policy["layers"]) == (16, 3)


def test_naming_the_same_class_again_drops_nothing(saved):
    saved("base: tiny-gru\npolicy: {width: 8}", "lab.yaml")
    assert load_recipe(saved(f"base: lab.yaml\npolicy: {{class_path: {GRU}}}")).policy["width"] == 8


def test_an_option_given_before_its_class_is_kept():
    recipe = load_recipe("tiny-gru", {"policy.width": 8, "policy": {"class_path": LSTM}})
    assert recipe.policy == {"class_path": LSTM, "width": 8}


def test_the_later_of_two_overrides_counts():
    assert merge({}, {"a": {"b": 1, "c": 1}, "a.b": 2}) == {"a": {"b": 2, "c": 1}}
    assert merge({}, {"a.b": 2, "a": {"b": 1}}) == {"a": {"b": 1}}


def test_a_table_among_a_class_s_options_keeps_its_dots():
    changes = {"policy": {"class_path": GRU, "rates": {"head.bias": 2}}}
    assert merge({}, changes) == changes


def test_another_class_on_the_command_line_drops_only_a_shipped_recipe_s_options(saved):
    mine = saved("base: tiny-gru\npolicy: {width: 8, layers: 3}")
    with pytest.raises(OnavError, match="would drop what .*r.yaml says of policy: layers\\."):
        load_recipe(mine, {"policy.class_path": LSTM, "policy.width": 8})
    load_recipe("tiny-gru", {"policy.class_path": LSTM})
    load_recipe(mine, {"policy.class_path": GRU})
    load_recipe(mine, {"policy": {"class_path": LSTM}})


def test_a_camera_cannot_take_the_name_of_the_depth_camera(saved):
    with pytest.raises(OnavError, match="no camera can be named aligned"):
        load_protocol(saved("base: r2r\ncameras: {aligned: {yaw_degrees: 90}}"))
