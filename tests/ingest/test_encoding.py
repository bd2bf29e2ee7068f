"""The one path from states to a shard."""

import hashlib
import io
import tarfile
import weakref

import numpy as np
import pytest
import torch

import onav
from onav.formats.shards import Sample, open_shard
from onav.formats.tar import Tar, pieces_of
from onav.ingest.encoding import Encoding, SampleBuilder, inference
from onav.ingest.template import template_of
from onav.spec.pose import Pose, yaw_rotation
from onav.spec.sensors import SensorSuite, State

STEPS = 200


@pytest.fixture
def encoding():
    template = template_of("tiny-gru")
    perception, card = template.perception, template.card
    return Encoding(perception, card.inputs.streams, SensorSuite({}), {})


def state_at(step):
    frames = {"rgb": np.full((48, 64, 3), step, np.uint8), "depth": np.ones((48, 64), np.float32)}
    pose = Pose((0, 0, 0), yaw_rotation(0))
    return State(step=step, frames=frames, gps=(0, 0), compass=0, pose=pose, memory={})


def finish(builder, steps):
    actions = np.ones(steps, np.int8)
    sample = Sample("scene", "0", "bed", {"actions": actions, "labels": actions})
    return builder.finish(sample, np.zeros(steps, bool))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_long_demonstration_stays_in_order_and_few_of_its_frames_are_held(encoding, overlap):
    frames = []
    with inference(overlap) as thread:
        builder = SampleBuilder(encoding, thread)
        for step in range(STEPS):
            state = state_at(step)
            frames.append(weakref.ref(state.frames["rgb"]))
            builder.add(state)
            assert sum(frame() is not None for frame in frames) < STEPS / 2
        sample = finish(builder, STEPS)
    assert sample.arrays["rgb"][:, 0, 0, 0].tolist() == list(range(STEPS))


def test_the_encoders_thread_computes_as_the_callers_would():
    with inference(overlap=True) as thread:
        settings = thread.submit(lambda: (torch.get_num_threads(), torch.is_grad_enabled()))
    assert settings.result() == (1, False)


@pytest.mark.parametrize("steps", [1, STEPS])
def test_a_fault_in_the_encoders_thread_stops_the_shard(encoding, steps, tmp_path, monkeypatch):
    def overflow(frames):
        return {"rgb": np.full((len(frames), 1), np.inf, np.float16)}

    monkeypatch.setattr(encoding.perception, "features", overflow)
    with (
        pytest.raises(onav.OnavError, match="float16 cannot hold"),
        inference(overlap=True) as thread,
        open_shard(tmp_path, "000000") as shard,
    ):
        builder = SampleBuilder(encoding, thread)
        for step in range(steps):
            builder.add(state_at(step))
        shard.add(finish(builder, steps))
    assert not any((tmp_path / "shards").iterdir())


def test_a_shard_has_the_bytes_that_tarfile_would_write(tmp_path):
    members = {"a.json": b"{}", "b" * 100: bytes(512), "c" * 101: b"", "é": bytes(9 << 20)}
    expected = io.BytesIO()
    with (
        (tmp_path / "ours.tar").open("wb") as stream,
        tarfile.open(fileobj=expected, mode="w") as theirs,
    ):
        ours = Tar(stream)
        for name, data in members.items():
            ours.write(pieces_of(name, data))
            header = tarfile.TarInfo(name)
            header.size, header.mode, header.uname, header.gname = len(data), 0o444, "onav", "onav"
            theirs.addfile(header, io.BytesIO(data))
        digest = ours.finish()
    assert (tmp_path / "ours.tar").read_bytes() == expected.getvalue()
    assert digest == hashlib.sha256(expected.getvalue()).hexdigest()
