from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import onav
from onav.data.corpus import Corpus
from onav.data.loader import Loader
from onav.data.selection import hold_out
from onav.spec.recipe import Validation, load_recipe
from onav.training.request import Request
from onav.training.setup import Setup
from tests.helpers import features

LENGTHS = [1, 2, 5, 9, 17, 30, 31, 44, 60]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return Corpus([features(tmp_path_factory.mktemp("data"), LENGTHS)])


def loader(corpus, examples=None, **options):
    """`examples` are settings of the recipe."""
    settings = {"inflection_weight": 3.0, "policy.width": 8, **(examples or {})}
    folders = tuple(dataset.folder for dataset in corpus.datasets)
    setup = Setup(Request(load_recipe("tiny-gru", settings), folders, folders[0] / "unused"))
    defaults = {
        "batch_size": 4,
        "seed": 0,
        "window": None,
        "max_steps": 40,
        "budget": 100,
        "recurrent": False,
    }
    return Loader(
        demonstrations=corpus.demonstrations,
        examples=setup.loader(0).examples,
        **defaults | options,
    )


@given(
    st.integers(1, 9),
    st.none() | st.integers(1, 35),
    st.integers(1, 4),
    st.integers(60, 200),
    st.integers(0, 9),
)
def test_every_tensor_of_a_row_is_the_same_window_of_the_same_demonstration(
    corpus, batch_size, window, ranks, budget, seed
):
    stored = {s.name: (s.entry, s.dataset.read(s.entry)) for s in corpus.demonstrations}
    weight_seen, stops = dict.fromkeys(stored, 0.0), 0
    options = {
        "batch_size": batch_size,
        "window": window,
        "budget": budget,
        "seed": seed,
        "ranks": ranks,
    }
    shares = [
        share
        for rank in range(ranks)
        for share in loader(corpus, {"auxiliary.view": 1}, rank=rank, **options)
    ]
    for batch in (batch for share in shares for batch in share.micro_batches):
        steps, targets = batch.steps, batch.targets
        assert steps.streams["rgb"].dtype == torch.float16
        for row, (name, length) in enumerate(zip(batch.names, steps.lengths, strict=True)):
            entry, arrays = stored[name]
            start = int(np.flatnonzero((arrays["gps"] == steps.gps[row, 0].numpy()).all(1))[0])
            span = slice(start, start + length)
            previous = np.append(0, arrays["actions"][:-1] + 1)
            weights = np.where(previous != arrays["labels"] + 1, 3.0, 1.0)
            query = targets["query"][row, :length].numpy()
            expected = [
                (steps.streams["rgb"], arrays["rgb"][span]),
                (steps.streams["depth"], arrays["depth"][span]),
                (steps.compass, arrays["compass"][span]),
                (steps.goal, corpus.goals.index(entry.goal)),
                (steps.previous_action, previous[span]),  # Also where a window starts mid-episode.
                (steps.index, np.arange(length) + (start if span.stop <= 40 else 0)),
                (targets["labels"], arrays["labels"][span]),
                (targets["weights"], (weights / weights.sum())[span]),
                (targets["query_gps"], arrays["gps"][span][query]),
            ]
            for tensor, values in expected:
                np.testing.assert_allclose(tensor[row, :length], values, rtol=1e-6)
                assert not tensor[row, length:].any()
            weight_seen[name] += float(targets["weights"][row].sum())
            stops += int((targets["labels"][row, :length] == 0).sum())
    assert list(weight_seen.values()) == pytest.approx([1] * len(LENGTHS))
    assert stops == len(LENGTHS)  # Windows do not undersample STOP.


def test_a_misaligned_batch_cannot_be_built(corpus):
    batch = loader(corpus, budget=999).load(0).micro_batches[0]
    with pytest.raises(ValueError, match=r"labels is \[2, "):
        replace(batch, targets={"labels": batch.targets["labels"][:2]})
    with pytest.raises(ValueError, match="gps is"):
        replace(batch.steps, gps=batch.steps.gps[:, :-1])


def test_workers_change_nothing_even_with_noise(corpus):
    noisy = {"augmentation.pose_noise": 0.5}
    runs = [loader(corpus, noisy, workers=n, steps=range(7)) for n in (0, 3)] + [
        loader(corpus, steps=range(7))
    ]
    alone, threaded, exact = (
        torch.cat([b.steps.gps.flatten() for s in run for b in s.micro_batches]) for run in runs
    )
    assert torch.equal(alone, threaded)
    assert float((alone - exact)[exact != 0].std()) == pytest.approx(0.5, rel=0.1)


def arrays_of(examples, stored, random=None):
    example = examples.make(stored, random)
    return example.inputs | example.targets


def test_the_stop_weight_replaces_the_inflection_weight(corpus):
    made = arrays_of(loader(corpus, {"stop_weight": 10.0}).examples, corpus.demonstrations[-1])
    assert made["weights"][-1] / made["weights"][0] == pytest.approx(10 / 3)


def test_mirroring_exchanges_left_and_right_everywhere(packed):
    frames = Corpus([packed])
    settings = {
        "auxiliary": {"view": 1, "map": 1, "segmentation": 1},
        "policy.inputs": ["rgb", "depth", "goal", "trail"],
    }
    a, b = (
        arrays_of(
            loader(frames, settings | {"augmentation.mirror": mirror}).examples,
            frames.demonstrations[0],
            np.random.default_rng(2),
        )
        for mirror in (False, True)
    )
    to_the_right = a["trail"].reshape(-1, 6, 12)[..., -np.arange(12)]
    np.testing.assert_allclose(b["trail"].reshape(-1, 6, 12), to_the_right, atol=1e-4)
    for name in ("rgb", "depth", "target_view", "target_segmentation"):
        np.testing.assert_array_equal(b[name], a[name][:, :, ::-1])
    np.testing.assert_array_equal(
        np.unpackbits(b["target_map"], axis=-1), np.unpackbits(a["target_map"], axis=-1)[..., ::-1]
    )
    np.testing.assert_array_equal(b["labels"], np.array([0, 1, 3, 2])[a["labels"]])
    np.testing.assert_array_equal(
        b["previous_action"], np.array([0, 1, 2, 4, 3])[a["previous_action"]]
    )
    np.testing.assert_array_equal(
        np.c_[b["gps"], b["compass"]], np.c_[a["gps"], a["compass"]] * [1, -1, -1]
    )


def test_datasets_mix_by_goal_name_unless_their_features_differ(tmp_path):
    first = features(tmp_path / "a", [3, 3], goals=("sofa", "bed"))
    second = features(tmp_path / "b", [3, 3], goals=("chair", "sofa"))
    both = Corpus([first, second])
    examples = loader(both, {"auxiliary.categories": 1}).examples
    made = [arrays_of(examples, stored) for stored in both.demonstrations]
    assert [both.goals[each["goal"][0]] for each in made] == ["sofa", "bed", "chair", "sofa"]
    sofa_and_bed = both.datasets[0].read(both.datasets[0].entries[0])["target_categories"]
    np.testing.assert_array_equal(
        made[0]["target_categories"], np.c_[sofa_and_bed[:, 1], [-1] * 3, sofa_and_bed[:, 0]]
    )
    with pytest.raises(
        onav.OnavError, match=r"different encoders or cameras[\s\S]*\[6\] in .*\[7\] in"
    ):
        Corpus([first, features(tmp_path / "c", [3], width=7)])


def test_what_is_held_out_is_not_trained_on(corpus):
    training, held = hold_out(
        corpus.demonstrations, Validation(scenes=("scene1",), demonstrations=2)
    )
    assert (len(training), len(held)) == (5, 4) and not set(training) & set(held)
    assert "scene1" not in {stored.entry.scene for stored in training}
    with pytest.raises(onav.OnavError, match="would hold out all"):
        hold_out(corpus.demonstrations, Validation(scenes=4))
