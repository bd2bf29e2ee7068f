"""An import as a long job: parts, kills, crashes, and a source that changes."""

import errno
import os
import shutil
import signal

import pytest

import onav
from benchmarks.sources.loose_frames import write_streamvln
from onav.ingest.importing import image_files, job
from tests.helpers import start, wait_until
from tests.importing.helpers import imported, walks
from tests.reruns.commands import contents


@pytest.fixture(scope="module")
def many(once):
    """A source of three shards, and its dataset."""

    def make(out):
        source = write_streamvln(out / "source", walks(130, actions=[1, 2, 0]))
        imported("streamvln", source, out / "calm")

    return once("many to import", make)


def test_parts_and_workers_change_nothing(many, tmp_path):
    for part in (1, 0):
        runtime = onav.Runtime(workers=2 * part, part=(part, 2))
        account = onav.import_dataset("streamvln", many / "source", tmp_path, runtime=runtime)
        assert (account is None) == bool(part)
    assert contents(tmp_path) == contents(many / "calm")


def blocking(source, episode):
    """Make a frame a pipe, at which its reader waits for ever. Return what undoes that."""
    (frame,) = source.glob(f"images/*_{episode:06d}/rgb/002.jpg")
    data = frame.read_bytes()
    frame.unlink()
    os.mkfifo(frame)
    return lambda: (frame.unlink(), frame.write_bytes(data))


def test_it_continues_after_a_kill(many, tmp_path):
    source, out = shutil.copytree(many / "source", tmp_path / "source"), tmp_path / "data"
    unblock = blocking(source, 100)
    process = start("import", "streamvln", source, "--out", out, "--workers", 0)
    wait_until(lambda: any(out.glob("shards/.000001*")), process)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    unblock()
    first_shard = (out / "shards/000000.tar").stat()
    imported("streamvln", source, out)
    assert contents(out) == contents(many / "calm") and not any(out.glob("shards/.*"))
    assert (out / "shards/000000.tar").stat().st_ino == first_shard.st_ino


def test_an_episode_that_hangs_its_reader_stops_no_other(many, tmp_path):
    source = shutil.copytree(many / "source", tmp_path / "source")
    blocking(source, 1)
    runtime = onav.Runtime(workers=1, timeout=1.5)
    account, dataset = imported("streamvln", source, tmp_path / "data", limit=3, runtime=runtime)
    assert account["left_out"] == {"crashes its reader": 1}
    assert [entry.episode_id for entry in dataset.entries] == ["0", "2"]


def test_a_failing_disk_stops_the_job_and_costs_no_episode(many, tmp_path, monkeypatch):
    def read(path):
        if "house70_" in path:
            raise OSError(errno.EIO, "Input/output error")
        return content(path)

    content = image_files._content
    with monkeypatch.context() as patched, pytest.raises(OSError, match="Input/output"):
        patched.setattr(image_files, "_content", read)
        imported("streamvln", many / "source", tmp_path)
    imported("streamvln", many / "source", tmp_path)
    assert contents(tmp_path) == contents(many / "calm")


def test_a_source_may_be_copied_but_not_changed(many, tmp_path, monkeypatch):
    out = shutil.copytree(many / "calm", tmp_path / "data")
    source = shutil.copytree(many / "source", tmp_path / "source", copy_function=shutil.copy)
    imported("streamvln", source, out)
    with monkeypatch.context() as patched:  # The new times are now known, so nothing is read.
        patched.setattr(job, "run_units", None)
        imported("streamvln", source, out)
    first, second = sorted(source.glob("images/house99_*/rgb/*"))[:2]
    first.write_bytes(second.read_bytes())
    with pytest.raises(onav.OnavError, match="was made from other files"):
        imported("streamvln", source, out)
    assert contents(out) == contents(many / "calm")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("streamvln --rate 4", "--rate does not apply to `onav import streamvln`"),
        ("rosbag --rate 4 --distance 1", "each choose the frames"),
        ("rosbag --rate 0", "must be a positive number"),
        ('rosbag --cameras {"back":"x"}', "back_rgb"),
        ("streamvln --packing.failed keep", "takes only settings under `frames`"),
        ("streamvln --frames.depth.width 8", "gives no depth"),
        ("streamvln --protocol r2r", "32 by 24, and the camera of --protocol has other"),
        ("streamvln --protocol houses-pointnav", "train with `hindsight`"),
        ("streamvln --limit 0", "at least 1"),
    ],
)
def test_options_that_cannot_apply_are_refused(arguments, complaint, many, tmp_path, cli):
    kind, *options = arguments.split()
    status, _, err = cli("import", kind, many / "source", "--out", tmp_path / "data", *options)
    assert status == 1 and complaint in err and not (tmp_path / "data").exists()
