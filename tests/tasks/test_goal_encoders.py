import pytest

import onav
from onav.spec.protocol import load_protocol
from onav.spec.recipe import load_recipe
from onav.tasks.task import sensors_of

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
    assert recipe.encoders_of_goals(STREAMS) == {"photo": recipe.encoders["rgb"]}
    own = sensors_of(load_protocol("houses-imagenav"), {}).streams
    assert recipe.encoders_of_goals(own) == {"imagegoal": recipe.encoders["rgb"]}


def test_a_goal_can_have_an_encoder_of_its_own_or_none():
    recipe = recipe_with(photo=SMALL, outline=SMALL)
    assert recipe.encoders_of_goals(STREAMS) == {"photo": SMALL, "outline": SMALL}
    assert recipe.encoders_ahead.keys() == {"rgb", "depth"}
    assert recipe_with(photo=None).encoders_of_goals(STREAMS) == {}


def test_one_recipe_serves_all_of_onavs_tasks():
    assert recipe_with(imagegoal=SMALL, goal_text=SMALL).encoders_of_goals({}) == {}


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
        recipe_with(**{name: encoder}).encoders_of_goals(STREAMS)


def test_a_semantic_frame_has_no_encoder():
    with pytest.raises(onav.OnavError, match="encoders.back_semantic: .*come from `sensors`"):
        recipe_with(back_semantic=SMALL)
