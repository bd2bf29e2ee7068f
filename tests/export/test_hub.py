"""The real huggingface_hub client, against a Hub on loopback that serves folders."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading

import flask
from werkzeug.serving import make_server

import onav
from onav.policies.saved import load_policy
from tests.helpers import HERE, ROOT, json_lines

COMMIT = "c0ffee".ljust(40, "0")


def hub_of(root):
    app = flask.Flask("hub")

    def folder_of(kind, owner, name, revision="main"):
        if not (folder := root / kind / owner / name).is_dir():
            flask.abort(flask.Response(status=404, headers={"X-Error-Code": "RepoNotFound"}))
        if revision not in ("main", "v1", COMMIT):
            flask.abort(flask.Response(status=404, headers={"X-Error-Code": "RevisionNotFound"}))
        return folder

    def entry(path, folder):
        data, kind = (b"", "directory") if path.is_dir() else (path.read_bytes(), "file")
        named = {"type": kind, "path": str(path.relative_to(folder))}
        return named | {"size": len(data), "oid": hashlib.sha1(data).hexdigest()}

    @app.get("/api/<kind>/<owner>/<name>")
    @app.get("/api/<kind>/<owner>/<name>/revision/<revision>")
    def about(**repository):
        folder = folder_of(**repository)
        files = [
            {"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*") if p.is_file()
        ]
        return {"id": "{owner}/{name}".format(**repository), "sha": COMMIT, "siblings": files}

    @app.get("/api/<kind>/<owner>/<name>/tree/<revision>")
    @app.get("/api/<kind>/<owner>/<name>/tree/<revision>/<path:inside>")
    def tree(inside="", **repository):
        folder, is_deep = folder_of(**repository), flask.request.args["recursive"].lower() == "true"
        return [entry(path, folder) for path in (folder / inside).glob("**/*" if is_deep else "*")]

    @app.post("/api/<kind>/<owner>/<name>/paths-info/<revision>")
    def paths(**repository):
        folder = folder_of(**repository)
        asked = (folder / name for name in flask.request.form.getlist("paths"))
        return [entry(path, folder) for path in asked if path.exists()]

    @app.get("/<owner>/<name>/resolve/<revision>/<path:file>")
    @app.get("/<any(datasets):kind>/<owner>/<name>/resolve/<revision>/<path:file>")
    def resolve(file, kind="models", **repository):
        if not (path := (folder := folder_of(kind, **repository)) / file).is_file():
            return "", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
        response = flask.send_file(path, etag=entry(path, folder)["oid"])
        response.headers["X-Repo-Commit"] = COMMIT
        return response

    return make_server("127.0.0.1", 0, app, threaded=True)


CALLS = """
import contextlib, io, json, sys
from onav.cli.main import main
from onav.support.imports import own_the_process
import onav
own_the_process()
results = []
for line in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
        results.append((main(line.split()), said.getvalue(), "theirs" in sys.modules))
print(json.dumps([results, onav.load_agent("hf://lab/plain").goals]))
"""


def test_policies_and_datasets_load_from_the_hub_and_import_nothing_unasked(
    run, packed, houses, tmp_path
):
    models, datasets = tmp_path / "hub/models/lab", tmp_path / "hub/datasets/lab"
    for name in ("plain", "several/seed0", "custom"):
        shutil.copytree(run / "policy", models / name)
    (models / "plain" / "theirs.py").write_text("raise SystemExit")
    (tmp_path / "theirs.py").write_text("from onav.policies import Transformer as Theirs")
    for name in ("houses", "custom"):
        shutil.copytree(packed, datasets / name)
    for file, own in [
        (models / "custom/config.json", "onav.policies.Transformer"),
        (datasets / "custom/manifest.json", "onav.encoders.SmallFrames"),
    ]:
        file.write_text(file.read_text().replace(own, "theirs.Theirs"))
    (tmp_path / "h").symlink_to(houses)
    playing = "eval --episodes h/val --scenes h/scenes --sim builtin --limit 2 --workers"
    expected = {
        f"{playing} 1 --out a --policy hf://lab/plain": (0, "Success"),
        f"{playing} 0 --out b --policy hf://lab/plain@v1 hf://lab/several/seed0": (0, "Success"),
        "verify hf://datasets/lab/houses": (0, "is intact"),
        "train --config tiny-transformer --data hf://datasets/lab/houses@v1 --init hf://lab/plain "
        "--steps 1 --devices 1 --out run": (0, "run/policy"),
        f"{playing} 0 --out c --policy hf://lab/absent": (1, "Cannot download hf://lab/absent"),
        f"{playing} 0 --out c --policy hf://lab/several": (1, "holds no onav policy"),
        f"{playing} 0 --out c --policy hf://lab/plain/../x": (1, "as hf://OWNER/NAME"),
        "inspect hf://datasets/lab/absent": (1, "no packed dataset"),
        "train --config tiny-gru --data hf://datasets/lab/custom --out c": (1, "import theirs."),
        "validate --policy hf://lab/custom --data h": (1, "would import theirs.Theirs"),
        "export --policy hf://lab/custom --out c": (1, "--trust_code"),
        f"{playing} 0 --out c --policy hf://lab/custom": (1, "--trust_code"),
        f"{playing} 0 --out c --policy hf://lab/custom --trust_code": (0, "Success"),
    }
    server = hub_of(tmp_path / "hub")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = {name: x for name, x in os.environ.items() if not name.startswith("HF_")}
    variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.port}", "PYTHONPATH": str(ROOT)}
    variables |= {"HF_HOME": str(tmp_path / "cache"), "no_proxy": "127.0.0.1"}
    try:
        command = [sys.executable, "-c", CALLS, *expected]
        results, goals = json.loads(subprocess.check_output(command, cwd=tmp_path, env=variables))
    finally:
        server.shutdown()
    for (line, (status, words)), found in zip(expected.items(), results, strict=True):
        assert (found[0], words in found[1], found[2]) == (status, True, "--trust" in line), found
    onav.evaluate(run, houses / "val", houses / "scenes", tmp_path / "own", limit=2, runtime=HERE)
    for name in ("a", "b/lab-several-seed0", "c"):
        assert json_lines(tmp_path / name / "episodes.jsonl") == json_lines(
            tmp_path / "own" / "episodes.jsonl"
        )
    assert "bed" in goals and not list((tmp_path / "cache").rglob("*.py"))


def test_a_model_card_keeps_the_users_words_and_only_this_policys_scores(
    run, houses, tmp_path, cli
):
    from huggingface_hub import ModelCard

    saved, readme = load_policy(run), tmp_path / "policy" / "README.md"
    saved.save(readme.parent)
    card = ModelCard(readme.read_text())
    assert card.data.library_name == "onav" and "None are recorded" in card.text
    assert all(fact in card.text for fact in ("hfov_degrees: 79", "Scenes: 5", "bed, chair"))
    readme.write_text(readme.read_text() + "\nPlease cite us, café.\n")
    for name, policy in (("val", run), ("random", "random")):
        where = (houses / "val", houses / "scenes", tmp_path / name)
        onav.evaluate(policy, *where, limit=2, runtime=HERE)
    adding = ("card", "--policy", readme.parent, "--evaluations")
    assert "another policy" in cli(*adding, tmp_path / "random")[2]
    assert cli(*adding, tmp_path / "val")[0] == 0
    saved.save(readme.parent)
    assert "| val | builtin" in readme.read_text() and readme.read_text().endswith("café.\n")
    next(iter(saved.weights.values())).add_(1)
    saved.save(readme.parent)
    assert "| val |" not in readme.read_text() and readme.read_text().endswith("café.\n")
    readme.write_text(readme.read_text().replace("<!-- onav: end -->", ""))
    load_policy(run).save(readme.parent)
    assert [cli(*adding, tmp_path / "val")[0] for _ in range(2)] == [0, 0]
    assert "café" in readme.read_text() and readme.read_text().count("| val |") == 1
    readme.write_text("Mine alone")
    saved.save(readme.parent)
    assert readme.read_text() == "Mine alone"
