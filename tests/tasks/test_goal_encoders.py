import pytest

import onav
from onav.formats.dataset import Dataset
from onav.policies.saved import load_policy
from onav.spec.protocol import load_protocol
from onav.spec.recipe import load_recipe
from onav.tasks.task import sensors_of
from tests.helpers import HERE

SMALL = {"class_path": "onav.encoders.SmallFrames", "width": 8, "height": 6}
STREAMS = {
    "photo": onav.Stream("uint8", (12, 16, 3), "color", "episode", goal="image"),
    "outline": onav.Stream("uint8", (12, 16, 1), "mask", "episode", goal="image"),
    "bearing": onav.Stream("float32", (2,), "vector", goal="point"),
    "mirror": onav.Stream("uint8", (12, 16, 3), "color"),
}


def recipe_with(**encoders):
    return load_recipe("tiny-gru", {"encoders": encoders})


def test_a_colour_image_of_the_goal_gets_the_colour_encoder_whatever_its_name():
    recipe = load_recipe("tiny-gru")
    assert recipe.goal_encoders(STREAMS) == {"photo": recipe.encoders["rgb"]}
    own = sensors_of(load_protocol("houses-imagenav"), {}).streams
    assert recipe.goal_encoders(own) == {"imagegoal": recipe.encoders["rgb"]}


def test_a_goal_can_have_an_encoder_of_its_own_or_none():
    recipe = recipe_with(photo=SMALL, outline=SMALL)
    assert recipe.goal_encoders(STREAMS) == {"photo": SMALL, "outline": SMALL}
    assert recipe.encoders_ahead.keys() == {"rgb", "depth"}
    assert recipe_with(photo=None).goal_encoders(STREAMS) == {}


def test_one_recipe_serves_all_of_onavs_tasks():
    assert recipe_with(imagegoal=SMALL, goal_text=SMALL).goal_encoders({}) == {}


@pytest.mark.parametrize(
    ("name", "encoder", "hint"),
    [
        ("foto", SMALL, "Did you mean photo"),
        ("rbg", None, "Did you mean rgb"),
        ("bearing", SMALL, "as an image or as text"),
        ("mirror", SMALL, "as an image or as text"),
    ],
)
def test_an_encoder_for_no_frame_and_no_goal_is_refused(name, encoder, hint):
    with pytest.raises(onav.OnavError, match=f"encoders.{name}: .*{hint}"):
        recipe_with(**{name: encoder}).goal_encoders(STREAMS)


def test_a_semantic_frame_has_no_encoder():
    with pytest.raises(onav.OnavError, match="encoders.back_semantic: .*come from `sensors`"):
        recipe_with(back_semantic=SMALL)


class Photograph(onav.ImageNav):
    def sensors(self, protocol):
        return {"photo": super().sensors(protocol)["imagegoal"]}


def test_a_users_goal_is_packed_and_trained_on_under_its_own_name(tmp_path):
    houses, shards, protocol = tmp_path / "houses", tmp_path / "shards", tmp_path / "photo.yaml"
    protocol.write_text(f"base: houses-imagenav\ntask: {{class_path: {__name__}.Photograph}}")
    onav.make_houses(houses, task="imagenav", train=1, val=1, episodes_per_house=2)
    scenes, options = houses / "scenes", {"protocol": protocol, "runtime": HERE}
    onav.record(houses / "train", scenes, tmp_path / "demos", **options)
    own = {"encoders.photo": SMALL}
    onav.pack(tmp_path / "demos", scenes, shards, config="tiny-gru", overrides=own, **options)
    assert Dataset(shards).manifest.inputs.streams["photo"].shape == (6, 8, 3)

    def train(overrides):
        overrides = overrides | {"schedule.steps": 1}
        onav.train("tiny-gru", shards, tmp_path / "run", overrides=overrides)

    with pytest.raises(onav.OnavError, match="encoders.foto: .*Did you mean photo"):
        train({"encoders.foto": SMALL})
    train(own)
    assert "photo" in load_policy(tmp_path / "run").build().reads
