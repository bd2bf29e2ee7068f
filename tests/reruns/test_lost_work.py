"""Work whose files are gone or damaged is done again, and only that work."""

import os
import random
import shutil
from pathlib import Path

import pytest

import onav
from onav.support import digests
from tests.helpers import HERE
from tests.reruns.commands import arguments, contents

MENDING = [
    "houses",
    "houses with furniture",
    "record",
    "record with frames",
    "pack",
    "encode",
    "import-rim features",
    "eval",
]


def flip_a_bit(path, chance):
    data = bytearray(path.read_bytes())
    data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    path.write_bytes(data)


DAMAGE = {
    "deleted": lambda path, _: path.unlink(),
    "cut short": lambda path, _: os.truncate(path, path.stat().st_size // 2),
    "altered": flip_a_bit,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("command", MENDING)
def test_any_one_damaged_file_is_made_again(command, damage, workplace, cli):
    out, chance = Path("done", command), random.Random(command)
    whole = contents(out)
    for path in [*(out / name for name in whole if name != "job.json"), *out.glob(".work/*")]:
        DAMAGE[damage](path, chance)
        status, _, err = cli(*arguments(command, out))
        assert status == 0 and contents(out) == whole, (path, err)


def test_only_the_damaged_shard_is_packed_again(houses, demos, tmp_path, caplog):
    def pack():
        onav.pack(demos, houses / "scenes", tmp_path, limit=14, runtime=HERE)
        return {path.name: path.stat().st_mtime_ns for path in tmp_path.glob("shards/*")}

    before, shard = pack(), tmp_path / "shards" / "000001.tar"
    flip_a_bit(shard, random.Random(0))
    with pytest.raises(onav.OnavError, match="000001.tar"):
        onav.verify(tmp_path)
    after = pack()
    assert [name for name in before if before[name] != after[name]] == [shard.name]
    assert f"{shard} is missing or altered" in caplog.text and len(before) == 3
    onav.verify(tmp_path)


@pytest.mark.parametrize("command", MENDING)
def test_a_copy_without_hidden_files_is_complete_and_can_be_mended(command, workplace, cli):
    out = shutil.copytree(Path("done", command), Path("copy"), ignore=shutil.ignore_patterns(".*"))
    whole = contents(out)
    assert "already complete" in cli(*arguments(command, out))[2]
    (out / max(whole, key=lambda name: len(whole[name]))).unlink()
    assert cli(*arguments(command, out))[0] == 0 and contents(out) == whole


def test_a_digest_is_remembered_until_its_file_changes(tmp_path, monkeypatch):
    path, reads, read = tmp_path / "mesh.glb", [], digests.file_sha256
    monkeypatch.setattr(digests, "file_sha256", lambda file: reads.append(file) or read(file))
    monkeypatch.setattr(digests, "_SETTLED_NANOSECONDS", -1)
    path.write_bytes(bytes(1 << 17))
    first, status = digests.file_digest(path), path.stat()
    digests._caches.clear()  # As in the next process.
    assert digests.file_digest(path) == first and len(reads) == 1
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(b"\1" * (1 << 17))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # As `cp -p` would.
    assert digests.file_digest(path) != first


def test_a_run_never_stands_for_an_older_step_than_it_has_reached(workplace, cli):
    shutil.copytree("first/policy", "older")
    onav.train("recipe.yaml", "shards", "first", overrides={"seed": 1}, steps=2, devices=1)
    shutil.copytree("older", "first/policy", dirs_exist_ok=True)  # As a signal leaves it.
    for command in (
        arguments("eval", "new"),
        ["validate", "--policy", "first", "--data", "shards"],
    ):
        status, _, err = cli(*command)
        assert status == 1 and "has reached step 2, and its policy is from step 1" in err
    assert cli(*arguments("eval", "new"), "--policy", "first/policy")[0] == 0


def test_a_run_continues_with_edited_code_only_when_asked(workplace, cli):
    Path("my_constants.py").write_text("TURNS = 1  # A comment.\n")
    further = [*arguments("train", "done/train"), "--steps", 3]
    assert "continue with --allow_edits" in cli(*further)[2]
    assert cli(*further, "--resume", "done/train/checkpoints/step-00000002.ckpt")[0] == 0
    assert cli(*further, "--steps", 4)[0] == 0
    Path("my_constants.py").write_text("TURNS = 1  # Another comment.\n")
    assert cli(*further, "--steps", 5, "--allow_edits")[0] == 0
