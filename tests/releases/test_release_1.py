"""Release 1's programs keep working, and its folders open, continue and give the same results."""

import json
import shutil

import msgspec
import pytest

import onav
from onav.data.inputs import EncoderCard, Inputs
from onav.sim.simulator import SimulatorCard
from onav.spec.protocol import load_protocol
from onav.support.fingerprints import fingerprint
from tests.helpers import DATA
from tests.releases import surface, uses

RELEASE = DATA / "release_1"
SURFACE = json.loads((RELEASE / "surface.json").read_text())
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


def assert_holds(now, then, place=""):
    """All that the release gave is still given. More may have been added."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), place
        for key in then:
            assert_holds(now[key], then[key], f"{place}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for number, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{place}[{number}]")
    else:
        close = isinstance(then, float)
        assert now == (pytest.approx(then, rel=1e-4, abs=1e-4) if close else then), place


def assert_accepts_the_same_calls(now, then):
    by_name = {argument["name"]: argument for argument in now}
    for position, argument in enumerate(then):
        kept = by_name.pop(argument["name"])
        assert_holds(kept, argument, argument["name"])
        if argument["kind"].startswith("POSITIONAL"):
            assert now[position] is kept
    assert all("default" in new or new["kind"].startswith("VAR_") for new in by_name.values())


@pytest.mark.parametrize("name", SURFACE["names"])
def test_a_public_name_takes_the_same_arguments(name):
    now, then = surface.public_names()[name], SURFACE["names"][name]
    assert_accepts_the_same_calls(now.get("arguments", []), then.get("arguments", []))
    for member, arguments in then.get("members", {}).items():
        assert_accepts_the_same_calls(now["members"][member] or [], arguments or [])


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_takes_the_same_flags(command):
    now, then = surface.commands()[command], SURFACE["commands"][command]
    assert now["takes_settings"] >= then["takes_settings"]
    for name, flag in then["flags"].items():
        kept = now["flags"].pop(name)
        # Taking several values is no break, unless the flag could swallow a positional argument.
        may_widen = flag["values"] is None and all(each[0] == "-" for each in then["flags"])
        assert kept["values"] in (flag["values"], *["+"] * may_widen), name
        assert kept["required"] <= flag["required"], name
        assert not kept["choices"] or set(kept["choices"]) >= set(flag["choices"] or [None]), name
    assert not any(new["required"] for new in now["flags"].values())


@pytest.mark.parametrize("kind", ["recipes", "protocols"])
def test_shipped_settings_mean_the_same(kind):
    assert_holds({name: surface.shipped(kind, name) for name in SURFACE[kind]}, SURFACE[kind])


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
    done = {p: p.stat().st_mtime_ns for p in [*out.glob("shards/*"), *out.glob("content/*")]}
    assert done or state == "new" or name == "eval"
    assert_holds(uses.JOBS[name](out), EXPECTED["jobs"][name])
    assert done == {path: path.stat().st_mtime_ns for path in done}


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
