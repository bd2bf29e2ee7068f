"""A planted secret and a planted path reach nothing that a user shares."""

import gzip
import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import onav
from onav.support.sharing import shareable
from tests.helpers import HERE
from tests.training.test_wandb import only_loopback  # noqa: F401

SECRET = "s3cretvalue"
MINE = """
import onav
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from onav.policies import Loss
from torch import nn

class Notify(Callback):
    def __init__(self, channel): ...

class Remote(CSVLogger):
    def __init__(self, save_dir, login):
        super().__init__(save_dir)

class Noise(onav.Transform):
    reads, training_only = ("gps",), True
    def __init__(self, spec, *, table: str, api_key: str):
        super().__init__(spec)
    def apply(self, arrays, random):
        return {}

class Distance(Loss):
    stream = onav.Stream("float32", ())
    def __init__(self, spec, *, table: str):
        super().__init__(spec)
    def target(self, state):
        return 1.0
    def build(self, policy):
        self.head = nn.Linear(policy.width, 1)
    def forward(self, features, target):
        return self.head(features)[:, 0].square()

class Stop(onav.Expert):
    def __init__(self, protocol, random, *, token: str):
        super().__init__(protocol, random)
    def act(self, state, previous_action):
        return "STOP"

class Agent:
    def __init__(self, token, weights): ...
    def reset(self, goal): ...
    def act(self, observations):
        return 0
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MINE)
    yield tmp_path
    sys.modules.pop("mine", None)


def leaks(here, *patterns):
    """Every folder of this test session, the houses' too, counts as a private path."""
    private = [SECRET, here.parent.name, sys.prefix, str(Path(onav.__file__).parent)]
    found = []
    for pattern in patterns:
        files = [file for file in here.glob(pattern) if file.is_file()]
        assert files, pattern
        for file in files:
            data = file.read_bytes()
            data = gzip.decompress(data) if file.suffix == ".gz" else data
            found += [(str(file.relative_to(here)), x) for x in private if x.encode() in data]
    return found


def private_recipe(here, token=SECRET):
    checkpoints = "lightning.pytorch.callbacks.ModelCheckpoint"
    recipe = {
        "base": "tiny-gru",
        "schedule": {"steps": 2},
        "callbacks": [
            {"class_path": "mine.Notify", "channel": SECRET},
            {"class_path": checkpoints, "init_args": {"dirpath": str(here / "kept")}},
        ],
        "loggers": [{"class_path": "mine.Remote", "login": SECRET}],
        "transforms": [{"class_path": "mine.Noise", "table": str(here / "t"), "api_key": token}],
        "cache": {"folder": str(here / "cache")},
        "dagger": {"expert": {"class_path": "mine.Stop", "token": SECRET}},
        "checkpoints": {"snapshot_every_steps": 2},
        "wandb": {"mode": "offline"},
    }
    (here / "private.yaml").write_text(yaml.safe_dump(recipe))
    return here / "private.yaml"


def test_nothing_private_leaves_a_run(here, packed, houses, run, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(here / "script.py"), f"--token={SECRET}"])
    recipe = private_recipe(here)
    onav.train(recipe, packed, here / "run", devices=1, steps=1)
    with pytest.raises(onav.OnavError, match="other data or settings"):
        onav.train(private_recipe(here, "another"), packed, here / "run", devices=1)
    onav.train(private_recipe(here), packed, here / "run", devices=1)

    where = (houses / "val", houses / "scenes")
    common = {"limit": 1, "runtime": HERE}
    onav.evaluate(here / "run", *where, here / "results/run", wandb=True, videos=1, **common)
    onav.evaluate(run, *where, here / "results/plain", **common)
    agent = {"protocol": "hm3d-small", "agent_options": {"token": SECRET, "weights": str(recipe)}}
    onav.evaluate("mine.Agent", *where, here / "results/agent", **agent, **common)
    for ending in ("html", "tex", "md", "csv"):
        onav.report(sorted(here.glob("results/*")), out=here / f"table.{ending}")
    onav.write_model_card(here / "run", here / "results/run")
    onav.export(here / "run", here / "exported")

    shared = ["run/policy/**/*", "run/snapshots/**/*", "exported/**/*", "table.*", "results/*/*"]
    uploaded = ["**/wandb/offline-*/*.wandb", "**/wandb/offline-*/files/**/*"]
    assert leaks(here, *shared, *uploaded) == []
    assert "mine.Notify" in (here / "run/policy/README.md").read_text()


def test_nothing_private_leaves_a_dataset(here, houses):
    loss = {"class_path": "mine.Distance", "table": str(here / "t")}
    overrides = {"losses": {"distance": loss}, "packing.failed": "keep"}
    options = {"config": "tiny-gru", "overrides": overrides, "limit": 1}
    options |= {"demonstrator": "mine.Stop", "demonstrator_options": {"token": SECRET}}
    where = (houses / "train", houses / "scenes", here / "demos")
    onav.record(*where, runtime=HERE, **options)
    assert leaks(here, "demos/**/*") == []


def test_what_release_2_stored_does_not_pass_on(here, run, houses):
    """Release 2 wrote the callbacks' options as they were given."""
    callbacks = [{"class_path": "mine.Notify", "channel": SECRET, "folder": str(here)}]
    shutil.copytree(run / "policy", "old")
    card = json.loads(Path("old/config.json").read_text())
    card["training"]["settings"]["callbacks"] = callbacks
    Path("old/config.json").write_text(json.dumps(card))
    for name, policy in (("old", "old"), ("plain", run)):
        where = (houses / "val", houses / "scenes", f"results/{name}")
        onav.evaluate(policy, *where, limit=1, runtime=HERE)
    assert leaks(here, "results/old/*") == []
    summary = json.loads(Path("results/old/summary.json").read_text())
    summary["training"]["callbacks"] = callbacks
    Path("results/old/summary.json").write_text(json.dumps(summary))

    for ending in ("html", "tex", "md", "csv"):
        onav.report(["results/old", "results/plain"], out=f"table.{ending}")
    onav.write_model_card("old", "results/old")
    assert leaks(here, "table.*", "old/**/*") == []
    assert "bed" in onav.load_agent("old").goals


def test_plain_settings_stay_and_private_ones_are_still_told_apart():
    stopping = {"class_path": "lightning.pytorch.callbacks.EarlyStopping", "monitor": "val_loss"}
    plain = {
        "policy": {"class_path": "mine.Policy", "activation": "gelu", "max_tokens": 8},
        "encoders": {"rgb": {"class_path": "onav.encoders.Timm", "name": "timm/resnet18.a1_in1k"}},
        "subset": {"goals": ("TV / monitor",)},
        "callbacks": [stopping | {"patience": 3}],
    }
    assert shareable(plain) == plain
    places = ("/data/a", "~/a", "../a", "local-dir:/data/a", "https://me:word@example.org")
    hidden = [shareable({"goal_vectors": place})["goal_vectors"] for place in places]
    assert len(set(hidden)) == len(places) and all(x.startswith("withheld:") for x in hidden)
    once = shareable({"loggers": [{"class_path": "mine.Chat", "room": 1234}]})
    assert "1234" not in str(once) and shareable(once) == once
