"""Subsets, filters, weights between datasets, and spread samples of episodes."""

import gzip
import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import onav
from benchmarks.synthetic import GOALS, random_samples, write_dataset
from onav.data.plan import Plan, Quota
from onav.policies.saved import load_policy
from onav.spec.recipe import load_recipe
from onav.support.spread import spread_order
from onav.tasks.split import read_split
from onav.training.request import Request
from onav.training.setup import Setup
from tests.helpers import HERE, REAL, features, json_lines, needs_real_episodes, same_weights

SIZES = {"hall": 24, "flat": 12, "shed": 3, "hut": 1}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    scenes = [scene for scene, size in SIZES.items() for _ in range(size)]
    samples = (
        replace(sample, scene=scenes[n], success=[True, False, None][n % 5 % 3])
        for n, sample in enumerate(random_samples([2 + n % 7 for n in range(40)], 6))
    )
    return write_dataset(tmp_path_factory.mktemp("data"), samples)


def setup_of(*folders, **settings):
    return Setup(Request(load_recipe("tiny-gru", settings), folders, folders[0] / "unused"))


def entries(demonstrations):
    return {stored.entry for stored in demonstrations}


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.integers(0, 3), st.randoms())
def test_every_beginning_of_a_spread_order_covers_the_scenes_in_proportion(scenes, seed, chance):
    scenes, sizes = list(map(str, scenes)), Counter(map(str, scenes))
    order = spread_order(scenes, range(len(scenes)), seed)
    assert sorted(order) == list(range(len(scenes)))
    assert {scenes[item] for item in order[: len(sizes)]} == set(sizes)
    for count in range(len(scenes)):
        taken = Counter(scenes[item] for item in order[:count])
        assert max((taken[s] - 1) / n for s, n in sizes.items()) <= min(
            taken[s] / n for s, n in sizes.items()
        )
    shuffled = chance.sample(range(len(scenes)), len(scenes))
    again = spread_order([scenes[item] for item in shuffled], shuffled, seed)
    assert [shuffled[place] for place in again] == order


def test_samples_are_nested_and_share_their_validation_and_their_policys_shape(data):
    sizes = [{"demonstrations": 3}, {"fraction": 0.25}, {"steps": 100}, {"fraction": 1}]
    setups = [
        setup_of(data, subset=size, seed=seed, validation={"scenes": ["shed"]})
        for seed, size in enumerate(sizes)
    ]
    three, quarter, hundred, whole = (entries(setup.training) for setup in setups)
    assert three < quarter < hundred < whole and (len(quarter), len(whole)) == (9, 37)
    assert {entry.scene for entry in three} == {"hall", "flat", "hut"}
    assert 100 - 8 < sum(entry.steps for entry in hundred) <= 100
    assert len({(frozenset(entries(s.validation)), s.card.goals) for s in setups}) == 1
    assert entries(setup_of(data, subset={"fraction": 0.25, "seed": 1}).training) != entries(
        setup_of(data, subset={"fraction": 0.25}).training
    )


def test_filters(data):
    everything, first = entries(setup_of(data).training), GOALS[0]
    for subset, passes in (
        ({"scenes": ["shed", "hut"]}, lambda e: e.scene in ("shed", "hut")),
        ({"without_scenes": ["hall"]}, lambda e: e.scene != "hall"),
        ({"goals": [first]}, lambda e: e.goal == first),
        ({"without_goals": [first]}, lambda e: e.goal != first),
        ({"only_successful": True}, lambda e: e.success is not False),
    ):
        chosen = entries(setup_of(data, subset=subset).training)
        assert set() < chosen == set(filter(passes, everything)) < everything


def test_a_goal_that_is_filtered_out_is_unknown_to_the_policy_and_to_validation(data):
    setup = setup_of(data, subset={"without_goals": GOALS[:1]}, validation={"scenes": ["hall"]})
    assert GOALS[0] not in {*setup.card.goals, *(e.goal for e in entries(setup.validation))}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"subset.scenes": ["hal"]}, "subset.scenes: no scene hal. Did you mean hall"),
        ({"subset.without_goals": ["unicorn"]}, "no goal unicorn"),
        ({"subset.scenes": []}, "no demonstration to train on"),
        ({"subset.demonstrations": 41}, "only 40 are left"),
        ({"subset.steps": 10**6}, "subset.steps is 1,000,000"),
        ({"subset": {"fraction": 0.5, "steps": 9}}, "only one of"),
        ({"subset.fraction": 50}, "fraction"),
        ({"dataset_weights": [1, 2]}, "each of the 1 dataset"),
        ({"dataset_weights": [float("inf")]}, "finite"),
    ],
)
def test_a_selection_that_cannot_be_made_is_explained(settings, message, data):
    with pytest.raises(onav.OnavError, match=message):
        setup_of(data, **settings)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 5), st.data())
def test_with_quotas_every_demonstration_of_a_dataset_comes_as_often_as_the_others(
    a, b, batch, data
):
    draws = data.draw(st.integers(1, a + b - 1))
    plan = Plan([3] * (a + b), batch, 0, None, [Quota(a, draws), Quota(b, a + b - draws)])
    seen = Counter()
    for step in range(4 * plan.steps_per_epoch):
        seen.update(plan.members(step)[w.demonstration] for w in plan.global_batch(step))
    assert sum(seen[n] for n in range(a)) == 4 * draws
    for group in (range(a), range(a, a + b)):
        assert max(seen[n] for n in group) - min(seen[n] for n in group) <= 1


def test_weights_are_the_datasets_shares_of_what_is_loaded(data, tmp_path):
    few = features(tmp_path / "few", [20, 20], seed=1)
    loader = setup_of(data, few, dataset_weights=[1, 2], batch_size=7, window=8).loader(0)
    loaded = [loader.load(step) for step in range(6)]
    assert [each.demonstrations for each in loaded] == [7] * 6
    weight = Counter()
    for batch in (batch for each in loaded for batch in each.micro_batches):
        for name, row in zip(batch.names, batch.targets["weights"], strict=True):
            weight[str(few) in name] += row.sum().item()
    assert [weight[False], weight[True]] == pytest.approx([14, 28])
    with pytest.raises(onav.OnavError, match="less than one of the 42"):
        setup_of(data, few, dataset_weights=[1000, 1])
    with pytest.raises(onav.OnavError, match="leave nothing of it"):
        setup_of(data, few, dataset_weights=[1, 1], subset={"scenes": ["hall"]})


def test_a_run_resumes_on_its_selection_and_refuses_another(data, tmp_path):
    both = [data, features(tmp_path / "few", [4, 5, 6], seed=1)]
    chosen = {"subset.demonstrations": 12, "dataset_weights": [1, 1], "batch_size": 5}
    for out, steps in (("whole", 7), ("resumed", 4), ("resumed", 7)):
        onav.train("tiny-gru", both, tmp_path / out, overrides=chosen, steps=steps, devices=1)
    assert same_weights(tmp_path / "whole", tmp_path / "resumed")
    assert load_policy(tmp_path / "whole").card.training.settings["subset"]["demonstrations"] == 12
    for change in ({"subset.demonstrations": None}, {"dataset_weights": [1, 2]}):
        with pytest.raises(onav.OnavError, match="subset|dataset_weights"):
            onav.train("tiny-gru", both, tmp_path / "whole", overrides=chosen | change, devices=1)


def test_a_spread_limit_covers_the_scenes_in_every_command(houses, demos, tmp_path):
    options, scenes = {"limit": 6, "spread": True, "runtime": HERE}, houses / "scenes"
    onav.record(houses / "train", scenes, tmp_path / "demos", **options)
    onav.pack(demos, scenes, tmp_path / "shards", **options)
    onav.evaluate("random", houses / "train", scenes, tmp_path / "eval", **options)
    for name in ("demos", "shards"):
        summary = onav.inspect(tmp_path / name)
        assert (summary["episodes"], summary["scenes"]) == (6, 6)
    played = [result["identity"] for result in json_lines(tmp_path / "eval" / "episodes.jsonl")]
    assert played == [episode.identity for episode in read_split(tmp_path / "demos").episodes]
    whole = read_split(houses / "train")
    assert read_split(houses / "train", 99, spread=True).fingerprint == whole.fingerprint
    with pytest.raises(onav.OnavError, match="Give a --limit"):
        read_split(houses / "train", spread=True)


def test_a_spread_limit_warns_as_any_other_does(houses, tmp_path, caplog):
    content = json.loads(gzip.decompress(next(houses.glob("val/content/*")).read_bytes()))
    (tmp_path / "twice.json").write_text(
        json.dumps(content | {"episodes": content["episodes"] * 2})
    )
    read_split(tmp_path / "twice.json", 2, spread=True)
    assert "duplicate episode(s)" in caplog.text


@needs_real_episodes
def test_a_spread_sample_of_a_real_split_is_nested():
    split = REAL / "r2r_v1-3" / "val_seen"
    first, few, more = (
        read_split(split, limit, spread=spread).episodes
        for limit, spread in ((30, False), (30, True), (200, True))
    )
    assert len({e.scene_id for e in few}) == 30 > len({e.scene_id for e in first})
    assert set(few) < set(more)
