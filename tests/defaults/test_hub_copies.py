"""The Hub's cache serves only when asked for, and a range of a dataset costs only its bytes."""

import shutil
import threading

import flask
import pytest
from huggingface_hub import constants

from onav import OnavError
from onav.formats.hub import local_policy
from onav.support import storage
from tests.export.test_hub import COMMIT, hub_of
from tests.forked import Forked


def _uses_the_hub(check, folder):
    """The Hub's client reads its address once, so each check has a process of its own."""
    import huggingface_hub.hf_api

    server = hub_of(folder / "hub")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    constants.ENDPOINT = huggingface_hub.hf_api.api.endpoint = f"http://127.0.0.1:{server.port}"
    constants.HUGGINGFACE_CO_URL_TEMPLATE = (
        constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    )
    constants.HF_HUB_CACHE = str(folder / "cache")
    constants.HF_HUB_OFFLINE = False
    constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True
    check(server)


def with_a_hub(check, folder):
    process = Forked(_uses_the_hub, check, folder, variables={"no_proxy": "127.0.0.1"})
    _, said = process.communicate(timeout=900)
    assert process.returncode == 0, said


def _check_policies(server):
    cached = local_policy("hf://lab/policy")
    assert local_policy("hf://lab/policy@v1") == cached
    server.app = flask.Response(status=503)
    for name in ("hf://lab/policy", "hf://lab/policy@v1"):
        with pytest.raises(OnavError, match="cached copy may be old"):
            local_policy(name)
    assert local_policy(f"hf://lab/policy@{COMMIT}") == cached
    constants.HF_HUB_OFFLINE = True
    assert local_policy("hf://lab/policy") == cached


def test_a_cached_policy_serves_only_for_a_commit_or_offline(run, tmp_path):
    shutil.copytree(run / "policy", tmp_path / "hub/models/lab/policy")
    with_a_hub(_check_policies, tmp_path)


def _check_datasets(server):
    ranges = []
    server.app.before_request(lambda: ranges.append(flask.request.headers.get("Range")))
    assert storage.open_storage("hf://datasets/lab/data").read("0.tar", 100, 50) == bytes(50)
    assert list(filter(None, ranges)) == ["bytes=100-149"]
    server.app = flask.Response(status=503)
    storage._PAUSES = ()
    with pytest.raises(OnavError, match="Cannot read"):
        storage.open_storage("hf://datasets/lab/data").whole("0.tar")
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(OnavError, match="HF_HUB_OFFLINE is set"):
        storage.open_storage("hf://datasets/lab/data")


def test_a_dataset_is_read_by_exact_ranges_and_never_from_a_cache(tmp_path):
    (tmp_path / "hub/datasets/lab/data").mkdir(parents=True)
    (tmp_path / "hub/datasets/lab/data/0.tar").write_bytes(bytes(1000))
    with_a_hub(_check_datasets, tmp_path)
