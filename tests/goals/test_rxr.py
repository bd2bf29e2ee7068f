"""RxR's files, roles, languages and long instructions."""

import itertools
import json
import math
import re

import pytest

import onav
from onav import OnavError
from onav.formats.dataset import Dataset
from onav.spec.protocol import load_protocol
from onav.spec.streams import Stream, as_text
from onav.support.json_files import parse_json
from onav.tasks.split import read_split
from onav.tasks.task import GoalText
from tests.defaults.test_whole_text import WORDS, saved_model
from tests.goals.conftest import train
from tests.helpers import HERE, json_lines, read_gz, write_gz
from tests.vlm.models import small_vlm

TEXTS = {
    "en-US": "Walk past the bed and stop. " * 80,
    "hi-IN": "बाएँ मुड़ें और रुकें। " * 50,
    "te-IN": "ఎడమవైపు తిరిగి ఆగండి. " * 80,
    "en-IN": "Turn left and stop.",
}
LANGUAGES = ("en-US", "hi-IN", "te-IN", "en-IN", "hi-IN", "te-IN")
SMALL_CAMERA = {"camera": {"width": 32, "height": 24}}


@pytest.fixture
def folder(routes, tmp_path):
    """A split as RxR_VLNCE_v0 has it. Guides' ids count from 1, and followers' from 101."""
    episodes, truth = routes
    for role, first in (("guide", 1), ("follower", 101)):
        written = []
        paths = {}
        for number, (episode, language) in enumerate(zip(episodes, LANGUAGES, strict=True)):
            instruction = {
                "instruction_id": str(12 - number),
                "instruction_text": TEXTS[language],
                "language": language,
                "annotator_id": "0",
                "edit_distance": 0.1,
                "timed_instruction": [{"word": "a", "start_time": math.nan, "end_time": 1.5}],
            }
            own = {"episode_id": str(first + number), "info": {"role": role}}
            written.append(episode | own | {"instruction": instruction})
            paths[own["episode_id"]] = truth[episode["episode_id"]]
        write_gz(tmp_path / "val" / f"val_{role}.json.gz", {"episodes": written})
        write_gz(tmp_path / "val" / f"val_{role}_gt.json.gz", paths)
    return tmp_path / "val"


@pytest.fixture
def protocol(tmp_path):
    """Write a protocol with a small camera, which is quick to render."""
    numbers = itertools.count()

    def written(base="rxr", **settings):
        path = tmp_path / f"protocol-{next(numbers)}.yaml"
        path.write_text(json.dumps({"base": base, **SMALL_CAMERA, **settings}))
        return path

    return written


def ids(path, protocol):
    split = read_split(path, protocols=[load_protocol(protocol)])
    return [int(episode.episode_id) for episode in split.episodes]


def test_a_folder_stands_for_its_guides_in_all_languages(folder):
    facts = onav.inspect(folder)
    assert (facts["benchmark"], facts["episodes"], facts["demonstrations"]) == ("rxr", 6, 6)
    assert facts["languages"] == {"en-IN": 1, "en-US": 1, "hi-IN": 2, "te-IN": 2}
    assert read_split(folder, protocols=None).protocol == load_protocol("rxr")


def test_a_protocol_chooses_roles_and_languages(folder, protocol):
    assert ids(folder, "rxr-en") == ids(folder, "r2r-streamvln") == [1, 4]
    assert ids(folder, "rxr-navila") == [1]
    assert ids(folder / "val_follower.json.gz", "rxr-en") == [101, 104]
    both = protocol(episodes={"roles": ["guide", "follower"], "languages": ["te-IN"]})
    assert sorted(ids(folder, both)) == [3, 6, 103, 106]


def test_a_choice_that_cannot_be_met_is_refused(folder, protocol):
    followers = protocol(episodes={"roles": ["follower"]})
    with pytest.raises(OnavError, match="holds one role"):
        ids(folder / "val_guide.json.gz", followers)
    with pytest.raises(OnavError, match="languages"):
        load_protocol(protocol(episodes={"languages": ["hindi"]}))
    content = read_gz(folder / "val_guide.json.gz")
    write_gz(folder / "val_guide.json.gz", {"episodes": content["episodes"][1:3]})
    with pytest.raises(OnavError, match="no episode in the protocol's languages"):
        ids(folder, "rxr-en")
    (folder / "val_follower.json.gz").unlink()
    with pytest.raises(OnavError, match="has no SPLIT_follower.json.gz"):
        ids(folder, followers)


def test_scores_come_by_language_and_from_either_roles_gt(folder, mp3d, protocol, tmp_path):
    guides, followers = (folder / f"val_{role}_gt.json.gz" for role in ("guide", "follower"))
    paths = read_gz(guides)
    write_gz(followers, read_gz(followers) | {"2": paths.pop("2")})
    write_gz(guides, paths)
    out = tmp_path / "out"
    summary = onav.evaluate("replay", folder, mp3d, out, protocol=protocol(), runtime=HERE)
    hindi = summary["by_language"]["hi-IN"]
    assert (hindi["episodes"], hindi["metrics"]["ndtw"]["mean"]) == (2, 1)
    assert tuple(line["language"] for line in json_lines(out / "episodes.jsonl")) == LANGUAGES
    rows = [line.split() for line in onav.report(out, tmp_path / "page.html").splitlines()]
    assert [row.count("100.0") >= 3 for row in rows if "te-IN" in row] == [True]
    page = (tmp_path / "page.html").read_text()
    assert json.dumps(TEXTS["te-IN"].strip()) in page and "for each language" in page


def test_a_limit_counts_among_the_chosen_languages(folder, mp3d, protocol, tmp_path):
    hindi = protocol(episodes={"languages": ["hi-IN"]})
    summary = onav.evaluate(
        "replay", folder, mp3d, tmp_path / "out", protocol=hindi, limit=1, runtime=HERE
    )
    assert (list(summary["by_language"]), summary["episodes_in_split"]) == (["hi-IN"], 2)


def test_an_unreachable_goal_fails_and_leaves_no_mean_error(folder, mp3d, protocol, tmp_path):
    content = read_gz(folder / "val_guide.json.gz")
    content["episodes"][0]["goals"][0]["position"] = [500, 0, 500]
    write_gz(folder / "val_guide.json.gz", content)
    out = tmp_path / "out"
    summary = onav.evaluate("replay", folder, mp3d, out, protocol=protocol("rxr-en"), runtime=HERE)
    assert (summary["success"], len(summary["unreachable"])) == (0.5, 1)
    assert summary["spl"] == summary["reachable_only"]["metrics"]["spl"]["mean"] / 2
    assert summary["all"]["metrics"]["navigation_error"]["mean"] is None
    assert summary["reachable_only"]["metrics"]["navigation_error"]["mean"] < 1
    assert "1 unreachable" in onav.report(out)


def test_turns_of_30_degrees_become_two_of_15(folder, mp3d, protocol, tmp_path):
    halved = protocol("rxr-en", turn_degrees=15)
    onav.pack(folder, mp3d, tmp_path / "shards", config="frames", protocol=halved, runtime=HERE)
    truth = read_gz(folder / "val_guide_gt.json.gz")
    dataset = Dataset(tmp_path / "shards")
    assert len(dataset.entries) == 2
    for entry in dataset.entries:
        written = truth[entry.episode_id]["actions"]
        doubled = [action for action in written for _ in range(2 if action > 1 else 1)]
        assert dataset.read(entry)["labels"].tolist() == doubled != written
        assert entry.success and entry.drift < 1e-4


def test_the_test_split_gives_a_line_for_each_instruction(folder, mp3d, protocol, tmp_path):
    episodes = read_gz(folder / "val_guide.json.gz")["episodes"]
    for episode in episodes:
        del episode["goals"], episode["reference_path"]
    secret = write_gz(tmp_path / "test" / "test_challenge_guide.json.gz", {"episodes": episodes})
    options = {"protocol": protocol(), "runtime": HERE}
    agent = "tests.goals.test_rxr.Glancing"
    result = onav.evaluate(agent, secret.parent, mp3d, tmp_path / "out", **options)
    lines = json_lines(tmp_path / "out" / "predictions.jsonl")
    assert result["predictions"].endswith("predictions.jsonl")
    assert [line["instruction_id"] for line in lines] == [7, 8, 9, 10, 11, 12]
    for line, episode in zip(lines, reversed(episodes), strict=True):
        assert line["path"][0] == episode["start_position"]
    assert max(len(line["path"]) for line in lines) == 2

    episodes[0]["instruction"]["instruction_id"] = "7"
    write_gz(secret, {"episodes": episodes})
    with pytest.raises(OnavError, match="instruction_id of its own"):
        onav.evaluate(agent, secret, mp3d, tmp_path / "again", **options)


class Glancing:
    def reset(self, goal):
        self.actions = iter(["LOOK_DOWN", "MOVE_FORWARD", "TURN_LEFT", "STOP"])

    def act(self, observations):
        return next(self.actions)


def texts_in(shards):
    dataset = Dataset(shards)
    return {as_text(dataset.read(entry)["goal_text"][0]) for entry in dataset.entries}


def test_long_instructions_reach_a_language_model_whole(folder, mp3d, protocol, models, tmp_path):
    shards = tmp_path / "shards"
    short = protocol(max_steps=4, episodes={"roles": ["follower"], "languages": ["te-IN"]})
    overrides = {"packing.overlong": "keep"}
    onav.pack(
        folder, mp3d, shards, config="frames", overrides=overrides, protocol=short, runtime=HERE
    )
    assert texts_in(shards) == {TEXTS["te-IN"].strip()} and len(TEXTS["te-IN"].encode()) > 4096
    overrides = small_vlm(models / "idefics3") | {"batch_size": 1}
    policy = onav.train("tiny-vlm", shards, tmp_path / "run", overrides=overrides, steps=1)
    onav.evaluate(policy, folder, mp3d, tmp_path / "out", lanes=1, runtime=HERE)
    played = json_lines(tmp_path / "out" / "episodes.jsonl")
    assert [line["episode_id"] for line in played] == ["3", "6"]  # They are the guides'.


def test_text_that_was_stored_in_2048_bytes_mixes_with_longer_text(
    folder, mp3d, protocol, models, tmp_path, monkeypatch, caplog
):
    def pack(out, language):
        chosen = protocol(episodes={"languages": [language]})
        onav.pack(folder, mp3d, tmp_path / out, config="frames", protocol=chosen, runtime=HERE)
        return tmp_path / out

    def vlm(data, out):
        overrides = small_vlm(models / "idefics3") | {"batch_size": 2}
        return onav.train("tiny-vlm", data, tmp_path / out, overrides=overrides, steps=1)

    with monkeypatch.context() as earlier:
        earlier.setattr(
            GoalText, "stream", Stream("uint8", (2048,), "text", "episode", goal="text")
        )
        old = pack("old", "en-IN")
        old_policy = vlm(old, "old-run")
    pack("old", "en-IN")
    new = pack("new", "en-US")
    assert [Dataset(each).manifest.arrays["goal_text"].shape for each in (old, new)] == [
        (2048,),
        (16384,),
    ]
    onav.validate(vlm([new, old], "run"), old)
    onav.validate(old_policy, pack("short", "en-IN"))
    with pytest.raises(OnavError, match="over the 2,048 bytes"):
        onav.validate(old_policy, new)
    short = protocol(max_steps=3, episodes={"languages": ["en-IN"]})
    onav.evaluate(old_policy, folder, mp3d, tmp_path / "out", protocol=short, runtime=HERE)
    onav.encode(old, tmp_path / "encoded", config="tiny-gru")
    assert texts_in(tmp_path / "encoded") == {TEXTS["en-IN"]}


def test_a_text_encoder_reads_them_whole_and_refuses_letters_that_it_lacks(
    folder, mp3d, protocol, tmp_path
):
    def pack_with(words):
        text = {"class_path": "onav.encoders.Text", "output": "tokens", "max_tokens": 600}
        model = saved_model(tmp_path / f"model-{len(words)}", words=words)
        overrides = {"encoders.goal_text": text | model}
        onav.pack(folder, mp3d, shards, overrides=overrides, protocol=protocol(), runtime=HERE)

    shards = tmp_path / "shards"
    with pytest.raises(onav.OnavError, match=r"no tokens for most of 2 text\(s\)"):
        pack_with(WORDS)
    pack_with([*WORDS, *sorted(set(re.findall(r"[^ .।]+", TEXTS["hi-IN"] + TEXTS["te-IN"])))])
    dataset = Dataset(shards)
    tokens = {e.episode_id: dataset.read(e)["goal_text"][0].any(1).sum() for e in dataset.entries}
    assert tokens["3"] == 80 * 4 + 4  # Each of its four parts begins with a token of its own.
    policy = train(shards, tmp_path / "run")
    short = protocol(max_steps=2)
    summary = onav.evaluate(policy, folder, mp3d, tmp_path / "out", protocol=short, runtime=HERE)
    assert summary["episodes"] == 6


def test_nan_becomes_null_only_outside_strings():
    content = [float("nan"), 'NaN "NaN\\', {"NaN": float("nan")}, '\\"', float("nan"), "NaN"]
    expected = [None, 'NaN "NaN\\', {"NaN": None}, '\\"', None, "NaN"]
    assert parse_json(json.dumps(content).encode(), list, "a file") == expected
