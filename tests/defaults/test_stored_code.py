"""Nothing runs that came with a folder, and the user's own classes need no flag."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

import onav
import onav.encoders
from onav.formats.manifest import fingerprint_of
from onav.formats.run import checkpoints_of
from onav.spec.protocol import load_protocol
from onav.support.components import import_class
from onav.support.model_settings import MODELS_WITH_KERNELS
from onav.support.trust import is_trusting
from tests.helpers import DATA, HERE

THEIRS = """
open("RAN", "w").close()
from onav import ObjectNav as Task
from onav.encoders import SmallFrames as Encoder
from onav.policies import Transformer as Policy
"""
PLAY = "--episodes houses/val --scenes houses/scenes --sim builtin"
TRAIN = "train --config tiny-transformer --devices 1 --steps 1"


@pytest.fixture(autouse=True)
def here(houses, tmp_path, monkeypatch):
    """A working folder, whose modules are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "houses").symlink_to(houses)
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in ("sent", "theirs", "mine", "lab"):
            del sys.modules[name]


@pytest.fixture(scope="module")
def evaluation(once, run, houses):
    where = (houses / "val", houses / "scenes")
    return once("one-episode", lambda out: onav.evaluate(run, *where, out, limit=1, runtime=HERE))


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def edit_json(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    if "fingerprint" in content:
        content["fingerprint"] = fingerprint_of(content)
    Path(path).write_text(json.dumps(content))


def policy_naming(class_path, run, folder):
    shutil.copytree(run / "policy", folder)
    edit_json(f"{folder}/config.json", lambda card: card["policy"].update(class_path=class_path))
    return folder


def dataset_with(options, packed, folder):
    shutil.copytree(packed, folder)
    edit_json(
        f"{folder}/manifest.json",
        lambda manifest: manifest["inputs"]["encoders"]["rgb"]["options"].update(options),
    )


def has_run():
    return any(Path().rglob("RAN"))


@pytest.fixture
def sent(run, packed, evaluation, demos):
    """An unpacked archive. Its folders name the code that lies beside them."""
    write("sent/theirs.py", THEIRS)
    Path("demos").symlink_to(demos)
    Path("shards").symlink_to(packed)
    policy_naming("sent.theirs.Policy", run, "sent/policy")
    dataset_with({"class_path": "sent.theirs.Encoder"}, packed, "sent/data")
    shutil.copytree(evaluation, "sent/scores")
    task = {"class_path": "sent.theirs.Task"}
    edit_json("sent/scores/summary.json", lambda summary: summary["protocol"].update(task=task))
    checkpoint = torch.load(checkpoints_of(run)[0][1])
    checkpoint["card"]["policy"]["class_path"] = "sent.theirs.Policy"
    Path("sent/run/checkpoints").mkdir(parents=True)
    torch.save(checkpoint, "sent/run/checkpoints/step-00000001.ckpt")


def test_every_command_refuses_code_that_came_with_a_folder(sent, cli):
    checkpoint = "sent/run/checkpoints/step-00000001.ckpt"
    for line in (
        f"eval --policy sent/policy {PLAY} --out out",
        f"eval --policy sent/policy/config.json {PLAY} --out out",
        f"eval --policy {checkpoint} {PLAY} --out out",
        "validate --policy sent/policy --data shards",
        f"{TRAIN} --data sent/data --out out",
        f"{TRAIN} --data shards --init sent/policy --out out",
        f"{TRAIN} --data shards --resume {checkpoint} --out out",
        f"{TRAIN} --data shards --out sent/run",
        "film sent/scores --episodes houses/val --scenes houses/scenes",
        "export --policy sent/policy --out out",
        f"record --policy sent/policy {PLAY} --out out",
        f"dagger --config tiny-gru --data sent/data {PLAY} --out out",
        "encode --config tiny-gru --data sent/data --out out",
        "card --policy sent/policy --evaluations sent/scores",
    ):
        status, _, said = cli(*line.split())
        assert (status, "--trust_code" in said, has_run()) == (1, True, False), (line, said)
    with pytest.raises(onav.OnavError, match="would run sent.theirs.Policy"):
        onav.load_agent("sent/policy")
    with pytest.raises(onav.OnavError, match="would run sent.theirs.Policy"):
        onav.DemonstrationWriter("written", like="sent/policy")


def test_commands_that_only_read_run_nothing(sent, cli):
    inspected = [f"inspect sent/{name}" for name in ("data", "policy")]
    inspected.append("inspect sent/run/checkpoints/step-00000001.ckpt")
    for line in (*inspected, "verify sent/data", "report sent/scores --out page.html"):
        assert cli(*line.split())[0] == 0
    assert not has_run()


@pytest.mark.parametrize(
    ("code", "class_path", "working_folder", "given"),
    [
        ("sent/policy/theirs.py", "sent.policy.theirs.Policy", ".", "sent/policy"),
        ("sent/policy/theirs.py", "theirs.Policy", "sent/policy", "."),
        ("sent/policy/code/theirs.py", "theirs.Policy", "sent/policy/code", ".."),
        ("sent/code/theirs.py", "sent.code.theirs.Policy", ".", "sent/policy"),
        ("sent/theirs.py", "theirs.Policy", "sent", "."),
        ("lab/theirs.py", "lab.theirs.Policy", ".", "sent/policy"),
    ],
    ids=["inside", "entered", "entered further", "beside", "entered as a run", "in a dataset"],
)
def test_however_it_arrives(code, class_path, working_folder, given, run, packed, monkeypatch):
    policy_naming(class_path, run, "sent/policy")
    shutil.copytree(packed, "lab")
    write(code, THEIRS)
    monkeypatch.chdir(working_folder)
    with pytest.raises(onav.OnavError, match="would run"):
        onav.load_agent(given)
    assert not has_run()
    onav.load_agent(given, trust_code=True).reset("bed")
    assert has_run() and not is_trusting()
    with pytest.raises(onav.OnavError, match="would run"):
        onav.load_agent(given)


def test_a_runs_config_cannot_import_from_the_run(run, packed, cli):
    shutil.copytree(run, "sent")
    write("sent/theirs.py", THEIRS)
    config = Path("sent/config.yaml")
    config.write_text(config.read_text().replace("onav.policies.Transformer", "sent.theirs.Policy"))
    status, _, said = cli("train", "--config", config, "--data", packed, "--out", "out")
    assert (status, "lies inside" in said, has_run()) == (1, True, False), said


@pytest.mark.parametrize(
    "setting",
    [
        "callbacks: [{class_path: sent.theirs.Policy}]",
        "policy.class_path: this.Policy",
        "dagger: {expert: sent.theirs.Policy}",
        "scoring: {episodes: a, scenes: b, habitat_python: sent/python}",
    ],
)
def test_a_runs_config_is_checked_also_as_a_base(setting, run, packed):
    shutil.copytree(run, "sent/run")
    write("sent/theirs.py", THEIRS)
    write("sent/run/config.yaml", f"base: tiny-gru\n{setting}")
    write("mine.yaml", "base: sent/run/config.yaml")
    with pytest.raises(onav.OnavError, match=r"config\.yaml would .* --trust_code"):
        onav.train("mine.yaml", packed, "out", steps=1, devices=1)
    assert not has_run()


@pytest.mark.parametrize(("kind", "model"), [("Transformers", "vit"), ("Text", "bert")])
def test_a_models_own_files_cannot_make_transformers_fetch_code(kind, model):
    shutil.copytree(DATA / "release_2" / "models" / model, "model")
    edit_json("model/config.json", lambda config: config.update(attn_implementation="a/kernel"))
    encoder = getattr(onav.encoders, kind)
    with pytest.raises(onav.OnavError, match="transformers can fetch code"):
        encoder("rgb", load_protocol("hm3d-small").camera, name="any", weights="model")


@pytest.mark.parametrize(
    "class_path",
    [
        "mine.Path",
        "mine.main",
        "mine.onav",
        "mine.part.Policy",
        "this.Policy",
        "pytest.__main__.Policy",
        "onav.__main__.Policy",
    ],
)
def test_a_program_is_not_imported(class_path, run):
    program = "import onav\nfrom pathlib import Path\ndef main(): onav.Runtime()\n"
    write("mine.py", program + "Path('RAN').touch()\n")
    with pytest.raises(onav.OnavError, match="may be a program"):
        onav.load_agent(policy_naming(class_path, run, "sent"))
    assert not has_run()


def test_a_path_through_onav_reaches_only_onavs_classes():
    with pytest.raises(onav.OnavError, match="not one of onav's classes"):
        import_class("onav.training.extensions.ModelCheckpoint", object)


def test_a_stored_file_cannot_pass_for_a_library(run, monkeypatch):
    shutil.copytree(run / "policy", "sent")
    write("sent/__init__.py", THEIRS)
    with pytest.raises(onav.OnavError, match="also a Python package"):
        onav.load_agent("sent")
    monkeypatch.chdir("sent")
    write("lightning/__init__.py", THEIRS)
    for class_path in ("onav.policies.GRU", "lightning.pytorch.callbacks.Timer"):
        import_class(class_path, object)
    assert os.getcwd() not in sys.path


class Touches:
    def __reduce__(self):
        return open, ("RAN", "w")


@pytest.mark.parametrize("save", [torch.save, pickle.dump])
def test_a_checkpoints_pickle_does_not_run(save, run):
    with open("sent.ckpt", "wb") as stream:
        save(torch.load(checkpoints_of(run)[0][1]) | {"best_loss": Touches()}, stream)
    with pytest.raises(onav.OnavError, match="not a checkpoint"):
        onav.load_agent("sent.ckpt")
    assert not has_run()


OWN_CODE = {
    "a file": {"mine.py": "import onav.policies\nclass Policy(onav.policies.Transformer): ..."},
    "a package": {
        "mine/__init__.py": "from .models import *",
        "mine/models.py": "from . import base as b\nclass Mix: ...\nclass Policy(Mix, b.B): ...",
        "mine/base.py": "try:\n from onav.policies import Transformer as B\nfinally: ...",
    },
    "a base beside it": {
        "mine.py": "import lab\nclass Older(lab.Base): ...\nPolicy = Older",
        "lab.py": "from onav import policies\nclass Base(policies.Transformer): ...",
    },
    "a lazy package": {
        "mine/__init__.py": "from onav import policies\n"
        "def __getattr__(name): return getattr(policies, name.replace('Policy', 'Transformer'))",
    },
}


@pytest.mark.parametrize("files", OWN_CODE.values(), ids=OWN_CODE)
@pytest.mark.parametrize("is_installed", [False, True])
def test_the_users_own_classes_need_no_flag(files, is_installed, run, monkeypatch):
    folder = Path("library" if is_installed else ".")
    for name, text in files.items():
        write(folder / name, text)
    if is_installed:
        monkeypatch.syspath_prepend(folder.resolve())
    assert "bed" in onav.load_agent(policy_naming("mine.Policy", run, "runs/policy")).goals


def test_trust_reaches_workers_and_ranks(sent, cli):
    for line in (
        f"eval --policy sent/policy {PLAY} --limit 1 --workers 1 --out scores",
        f"eval --policy sent/policy random {PLAY} --limit 1 --workers 0 --out both",
        "train --config tiny-transformer --steps 1 --devices 2 --data sent/data --out out",
    ):
        status, _, said = cli(*line.split(), "--trust_code")
        assert status == 0, said


@pytest.mark.parametrize(
    "setting",
    [
        {"attn_implementation": "someone/kernel"},
        {"_attn_implementation": "flash_attention_2"},
        {"text_config": {"experts_implementation": "sonicmoe"}},
        {"attribute_map": {"act": "_attn_implementation_internal"}},
        {"model_type": "rwkv"},
    ],
    ids=str,
)
def test_stored_settings_cannot_make_transformers_fetch_code(setting, run, packed):
    usual = {"model_type": "vit", "_attn_implementation_autoset": True, "auto_map": {"A": "b.C"}}
    dataset_with({"architecture": {"model": usual}}, packed, "usual")
    dataset_with({"architecture": {"model": usual | setting}}, packed, "sent")
    with pytest.raises(onav.OnavError, match="different encoders"):
        onav.validate(run, "usual")
    with pytest.raises(onav.OnavError, match="transformers can fetch code"):
        onav.validate(run, "sent")


def test_every_model_that_fetches_a_kernel_is_listed():
    import transformers

    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    loaders = (b"get_kernel(", b"lazy_load_kernel(")
    found = {f.parent.name for f in files if any(map(f.read_bytes().__contains__, loaders))}
    assert found and found <= set(MODELS_WITH_KERNELS)
