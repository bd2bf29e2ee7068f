"""`inspect` and `film` refuse an option that they would not heed."""

import pytest

import onav
from tests.helpers import FLAT_DEMOS, HERE, SCENES, json_lines


def test_a_dataset_takes_no_protocol(packed):
    with pytest.raises(onav.OnavError, match="holds its own"):
        onav.inspect(packed, protocol="hm3d-2022")


def test_film_leaves_out_no_episode_that_was_named(tmp_path):
    onav.evaluate("replay", FLAT_DEMOS, SCENES, tmp_path, limit=2, runtime=HERE)
    names = ["{scene}/{episode_id}".format(**x) for x in json_lines(tmp_path / "episodes.jsonl")]
    for options, complaint in [
        ({"only": names, "outcome": "crashed"}, "another outcome"),
        ({"only": names, "limit": 1}, "--limit is 1"),
        ({"objects": tmp_path / "absent"}, "Check the path"),
    ]:
        with pytest.raises(onav.OnavError, match=complaint):
            onav.film(tmp_path, FLAT_DEMOS, SCENES, runtime=HERE, **options)
