import numpy as np
import pytest

from onav.evaluation.summary import mean_of, proportion_of

TRIALS = 800


@pytest.mark.parametrize(
    ("scenes", "a", "b"),
    [(11, 3, 6), (20, 9, 1), (50, 2, 2), (5, 20, 20)],
    ids=["mp3d", "high", "varied", "few"],
)
def test_intervals_cover_the_truth_95_times_in_100(scenes, a, b):
    """Scenes of unequal size have their own success rate, drawn from Beta(a, b)."""
    random, truth, covered = np.random.default_rng(0), a / (a + b), np.zeros(4)
    for _ in range(TRIALS):
        scene = np.repeat(np.arange(scenes), random.integers(20, 120, scenes))
        rate = random.beta(a, b, scenes)[scene]
        success, rival = (random.random(len(scene)) < chance for chance in (rate, 0.8 * rate))
        estimates = [
            (proportion_of(success, scene), truth),
            (mean_of(success * random.random(len(scene)), scene, (0, 1)), truth / 2),
            (mean_of(1.0 * success - rival, scene), 0.2 * truth),
            (proportion_of(success, np.arange(len(scene))), truth),
        ]
        covered += [estimate.low <= value <= estimate.high for estimate, value in estimates]
    *grouped, ignoring_scenes = covered / TRIALS
    assert all(0.915 <= share <= 0.985 for share in grouped), grouped
    assert ignoring_scenes < 0.9


def test_no_failure_is_not_certainty_and_one_episode_has_no_interval():
    perfect = proportion_of([1] * 100, list("abcdefghij") * 10)
    assert perfect.high == 1 and 0.9 < perfect.low < 0.97
    assert mean_of([0.5], ["a"]).low is None
    assert mean_of([1] * 4, list("aabb")).low is None
