"""Tables name what a recipe says, by the recipe's own keys."""

import csv
import json
import shutil

import pytest

import onav
from tests.helpers import HERE

RESNET = {"class_path": "onav.encoders.Timm", "name": "timm/resnet18.a1_in1k", "size": [48, 64]}


def vit(name, layers):
    architecture = {"model": {"num_hidden_layers": layers, "hidden_size": 64 * layers}}
    return {"class_path": "onav.encoders.Transformers", "name": name, "architecture": architecture}


@pytest.fixture(scope="module")
def evaluation(once, run, houses):
    where = (run, houses / "val", houses / "scenes")
    return once("two episodes", lambda out: onav.evaluate(*where, out, limit=2, runtime=HERE))


@pytest.fixture
def table(evaluation, tmp_path):
    """Returns the columns of a table whose rows have these changes to their training."""

    def make(*changes, columns=()):
        folders = [tmp_path / f"row{number}" for number in range(len(changes))]
        for folder, change in zip(folders, changes, strict=True):
            shutil.copytree(evaluation, folder, dirs_exist_ok=True)
            summary = json.loads((folder / "summary.json").read_text())
            summary["policy"] |= {"family": folder.name, "fingerprint": folder.name}
            summary["training"] |= change
            (folder / "summary.json").write_text(json.dumps(summary))
        onav.report(folders, tmp_path / "table.csv", columns=columns)
        rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
        return {key: [row[key] for row in rows] for key in rows[0]}

    return make


def settings_among(columns):
    names = list(columns)
    return {key: columns[key] for key in names[names.index("soft_spl_seed_sd") + 1 : -3]}


def test_backbones_inside_the_policy_get_one_column(table):
    encoders = (vit("facebook/dinov2-small", 12), vit("google/siglip", 3), RESNET)
    columns = table(*({"backbones": {"rgb": each}} for each in encoders))
    assert settings_among(columns) == {
        "encoders.rgb": ["dinov2-small", "siglip", "resnet18.a1_in1k"]
    }


def test_encoders_that_ran_ahead_are_named_in_place_of_their_datasets(table):
    small = {"encoders": {"rgb": RESNET}, "data": ["1" * 16]}
    large = {"encoders": {"rgb": RESNET | {"size": 96}}, "data": ["2" * 16]}
    other = {"encoders": {"rgb": vit("google/siglip", 3)}, "data": ["3" * 16]}
    assert list(settings_among(table(small, other))) == ["encoders.rgb"]
    assert list(settings_among(table(small, large, other))) == ["encoders.rgb", "encoders.rgb.size"]
    more_data = small | {"data": ["4" * 16]}
    assert list(settings_among(table(small, more_data, other))) == ["encoders.rgb", "data"]


def test_columns_take_the_recipes_keys(table):
    expected = {
        "encoders.rgb.width": ["16"],
        "encoders.depth": ["SmallFrames"],
        "policy": ["Transformer"],
        "backbone.mode": ["ahead"],
        "subset.fraction": ["none"],
        "seed": ["0"],
    }
    assert expected.items() < table({}, columns=[*expected, "spl"]).items()
    tuned = table({"backbones": {"rgb": RESNET}}, columns=["encoders.rgb.name", "spl"])
    assert tuned["encoders.rgb.name"] == [RESNET["name"]]
    with pytest.raises(onav.OnavError, match="do not record"):
        table({}, columns=["step_budget", "spl"])
