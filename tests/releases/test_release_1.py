"""Release 1's folders open, continue and give the same results."""

import json
import shutil

import msgspec
import pytest

import onav
from onav.formats.inputs import EncoderCard, Inputs
from onav.sim.simulator import SimulatorCard
from onav.spec.protocol import load_protocol
from onav.support.fingerprints import fingerprint
from tests.helpers import DATA
from tests.releases import uses_1 as uses
from tests.releases.comparing import assert_holds, untouched

RELEASE = DATA / "release_1"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))
    return tmp_path / "release"


@pytest.mark.parametrize("name", uses.RUNS)
def test_a_run_acts_validates_and_resumes_as_it_did(name, copy):
    assert_holds(uses.use_run(name, copy / "runs" / name), EXPECTED["runs"][name])


@pytest.mark.parametrize("name", uses.JOBS)
@pytest.mark.parametrize("state", ["new", "half-finished", "finished"])
def test_a_job_ends_with_the_same_results(name, state, copy):
    out = copy / ("datasets/frames" if (state, name) == ("finished", "pack") else f"{state}/{name}")
    done = [*out.glob("shards/*"), *out.glob("content/*")]
    assert done or state == "new" or name == "eval"
    with untouched(done):
        assert_holds(uses.JOBS[name](out), EXPECTED["jobs"][name])


@pytest.mark.parametrize("out", ["datasets/frames", "half-finished/pack"])
def test_a_damaged_shard_is_packed_again_in_place(out, copy):
    shard = min((copy / out).glob("shards/*"))
    shard.write_bytes(shard.read_bytes()[:2000])
    assert_holds(uses.pack(copy / out), EXPECTED["jobs"]["pack"])


def test_a_new_evaluation_is_recognised_as_a_repeat_of_the_old_one(copy, caplog):
    uses.evaluate(copy / "finished" / "again")
    assert onav.report(["finished/eval", "finished/again"]).count("sampled, masked") == 1
    assert "counted once" in caplog.text


def test_digests_are_the_same(copy):
    digests = EXPECTED["digests"]
    assert {n: fingerprint(load_protocol(n)) for n in digests["protocols"]} == digests["protocols"]
    assert {p: onav.inspect(p)["fingerprint"] for p in digests["inspect"]} == digests["inspect"]


def test_a_field_that_is_added_counts_only_once_it_is_set():
    manifest = json.loads((RELEASE / "datasets" / "features" / "manifest.json").read_text())
    stored = {
        Inputs: manifest["inputs"],
        EncoderCard: manifest["inputs"]["encoders"]["depth"],
        SimulatorCard: manifest["made_by"]["simulator"],
    }
    for struct, content in stored.items():
        later = msgspec.defstruct("Later", [("added", int, 0)], bases=(struct,), frozen=True)
        assert fingerprint([msgspec.convert(content, later)]) == fingerprint([content])
        assert fingerprint(msgspec.convert(content | {"added": 1}, later)) != fingerprint(content)
