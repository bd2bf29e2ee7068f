"""Datasets on a real S3 server."""

import importlib
import shutil
import sys
import uuid

import boto3
import numpy as np
import pytest

import onav
from onav.formats.dataset import Dataset
from onav.spec.recipe import Cache
from onav.support import storage
from tests.datasets.object_store import Relay, s3_server
from tests.helpers import HERE, features, same_weights

pytestmark = pytest.mark.xdist_group("s3")
SECRET = "a-secret-that-must-stay-one"


@pytest.fixture(scope="module")
def port():
    with s3_server() as port:
        yield port


@pytest.fixture
def relay(port, monkeypatch):
    relay = Relay(port)
    settings = {
        "AWS_ENDPOINT_URL": relay.url,
        "AWS_ACCESS_KEY_ID": "the-key-of-a-test",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(storage, "_PAUSES", (0.01, 0.01))
    yield relay
    relay.shutdown()
    relay.server_close()


@pytest.fixture
def bucket(port, relay):
    s3 = boto3.Session().resource("s3", endpoint_url=f"http://127.0.0.1:{port}")
    return s3.create_bucket(Bucket=uuid.uuid4().hex)


def upload(folder, bucket):
    for path in (path for path in folder.rglob("*") if path.is_file()):
        bucket.put_object(Key=f"data/{path.relative_to(folder)}", Body=path.read_bytes())
    return f"s3://{bucket.name}/data"


def train(data, out, devices=1, steps=3, **overrides):
    overrides = {"batch_size": 3, "window": 40, "validation.demonstrations": 1} | overrides
    return onav.train("tiny-gru", data, out, overrides=overrides, steps=steps, devices=devices)


def test_training_on_two_ranks_gives_the_weights_of_local_data(frames, bucket, tmp_path, capfd):
    url, cache = upload(frames, bucket), {"folder": str(tmp_path / "cache")}
    train(frames, tmp_path / "local", 2)
    train(url + "/", tmp_path / "remote", 2, cache=cache)
    assert same_weights(tmp_path / "local", tmp_path / "remote")
    assert url in (tmp_path / "remote" / "config.yaml").read_text()
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    written += [text.encode() for text in capfd.readouterr()]
    assert not any(SECRET.encode() in data or b"the-key-of" in data for data in written)


def test_every_command_that_reads_a_dataset_takes_a_url(frames, bucket, tmp_path, cli):
    url = upload(frames, bucket)
    assert onav.inspect(url) == onav.inspect(frames) and "intact" in cli("verify", url)[1]
    encoder = {"encoders.depth": {"class_path": "tests.extending.ideas.Projection"}}
    settings = encoder | {"cache.folder": str(tmp_path / "cache")}
    for name, data in (("here", frames), ("there", url)):
        onav.encode(data, tmp_path / name, config="tiny-gru", overrides=settings, runtime=HERE)
    assert list((tmp_path / "cache").rglob("*.block"))
    assert onav.inspect(tmp_path / "there") == onav.inspect(tmp_path / "here")
    bucket.objects.delete()
    policy = train(upload(tmp_path / "here", bucket), tmp_path / "run")
    there = onav.validate(policy, url, insist=True)
    assert there == onav.validate(policy, tmp_path / "here", insist=True)
    assert onav.load_agent(policy).goals and list(policy.glob("encoders/*"))


def test_dropped_connections_are_retried(frames, bucket, relay, tmp_path, caplog):
    url = upload(frames, bucket)
    relay.drops_left = 7  # More in a row than s3fs retries by itself.
    dataset, local = Dataset(url), Dataset(frames)
    entry = dataset.entries[0]
    assert np.array_equal(
        np.asarray(dataset.read(entry)["rgb"]), np.asarray(local.read(entry)["rgb"])
    )
    assert relay.drops_left == 0 and "Trying again" in caplog.text

    relay.drops_left = 5
    assert same_weights(train(url, tmp_path / "remote"), train(frames, tmp_path / "local"))
    assert relay.drops_left == 0
    relay.drops_left = 10**6
    with pytest.raises(onav.OnavError, match=r"Cannot read s3://.*tar.*the same command continues"):
        dataset.read(entry)


def test_a_changed_or_missing_object_is_named(bucket, tmp_path):
    local = features(tmp_path / "data", [5, 9, 4])
    url, key = upload(local, bucket), "data/shards/000000.tar"
    dataset, content = Dataset(url), (local / "shards" / "000000.tar").read_bytes()
    for body, at_the_start, while_running in (
        (content[::-1], "tar has changed or is damaged at sample", "has changed"),
        (content[:900], "tar is truncated", "shorter than its manifest says"),
        (None, "tar is missing", "tar is missing"),
    ):
        bucket.put_object(Key=key, Body=body) if body else bucket.Object(key).delete()
        with pytest.raises(onav.OnavError, match=at_the_start):
            train(url, tmp_path / "run")
        with pytest.raises(onav.OnavError, match=while_running):
            dataset.read(dataset.entries[-1])
        with pytest.raises(onav.OnavError, match="000000.tar"):
            onav.verify(url)


def test_a_wrong_url_is_named(bucket, tmp_path, cli, monkeypatch):
    def error(url):
        status, _, err = cli("train", "--config", "tiny-gru", "--data", url, "--out", tmp_path)
        assert status == 1 and SECRET not in err
        return err

    assert "The bucket of s3://no-such-bucket/data/manifest.json does not exist" in error(
        "s3://no-such-bucket/data"
    )
    assert "no packed dataset at s3://" in error(f"s3://{bucket.name}/nothing")
    assert "Protocol not known" in error("s4://bucket/data")
    for url in (f"s3://key:{SECRET}@bucket/data", f"s3://bucket/data?token={SECRET}"):
        assert "put them in the environment" in error(url)
        assert SECRET not in "".join(cli("report", url)[1:]) + cli("train", url)[2]
    assert not list(tmp_path.iterdir())


def test_s3fs_is_an_extra(relay, monkeypatch):
    registry = importlib.import_module("fsspec.registry")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(registry._registry, "s3", raising=False)
    with pytest.raises(onav.OnavError, match=r"pip install .*\[s3\]"):
        onav.inspect("s3://bucket/data")


def read_all(dataset):
    return [np.asarray(dataset.read(entry)["rgb"]).sum() for entry in dataset.entries]


def test_the_cache_spares_the_server_and_keeps_to_its_size(frames, bucket, relay, tmp_path):
    url, folder, expected = upload(frames, bucket), tmp_path / "cache", read_all(Dataset(frames))
    folder.mkdir()
    (folder / "notes.txt").write_text("The user's.")
    assert read_all(Dataset(url, Cache(str(folder)))) == expected
    asked = relay.ranges_asked
    assert read_all(Dataset(url, Cache(str(folder)))) == expected and relay.ranges_asked == asked

    blocks = list(folder.rglob("*.block"))
    for path in blocks:
        path.write_bytes(path.read_bytes()[:999] + bytes(path.stat().st_size - 999))
    assert read_all(Dataset(url, Cache(str(folder)))) == expected and relay.ranges_asked > asked

    assert sum(path.stat().st_size for path in blocks) > 1e6
    assert read_all(Dataset(url, Cache(str(folder), gigabytes=0.0006))) == expected
    assert sum(path.stat().st_size for path in folder.rglob("*.block")) <= 0.6e6
    assert (folder / "notes.txt").read_text() == "The user's."


def test_a_cache_that_cannot_be_written_only_warns(frames, bucket, tmp_path, caplog):
    blocked = shutil.copy(frames / "index.jsonl", tmp_path / "a file")
    dataset = Dataset(upload(frames, bucket), Cache(str(blocked)))
    assert read_all(dataset) == read_all(Dataset(frames))
    assert caplog.text.count("Nothing more is cached") == 1
