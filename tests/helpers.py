import gzip
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.synthetic import GOALS, random_samples, write_dataset
from onav import Runtime
from onav.policies.saved import load_policy

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
HABITAT = DATA / "habitat"
SCENES = HABITAT / "scenes"
FLAT_EPISODES = HABITAT / "episodes" / "content" / "flat.json.gz"
FLAT_DEMOS = HABITAT / "demos" / "content" / "flat.json.gz"
HERE = Runtime(sim="builtin", workers=0)
ONAV = [sys.executable, "-m", "onav"]
ALL_TASKS = {"auxiliary": {"view": 0.3, "map": 0.5, "categories": 0.7}}
REAL = ROOT.parent / "shared" / "reference" / "episodes"
needs_real_episodes = pytest.mark.skipif(
    not REAL.is_dir(), reason="the benchmarks' own files may not be redistributed"
)


def read_gz(path):
    return json.loads(gzip.decompress(Path(path).read_bytes()))


def write_gz(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(json.dumps(content).encode(), compresslevel=1))
    return path


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def features(folder, lengths, width=6, goals=GOALS, seed=0):
    return write_dataset(folder, random_samples(lengths, width, goals, seed), goals)


def losses(run):
    return [line["loss"] for line in json_lines(run / "metrics.jsonl")]


def same_weights(first, second):
    a, b = load_policy(first).weights, load_policy(second).weights
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def start(*arguments, **options):
    """The onav command as a process of its own."""
    command = [*ONAV, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, **pipes, **options)


def run_command(*arguments, **options):
    process = start(*arguments, **options)
    out, err = process.communicate(timeout=900)
    assert process.returncode == 0, err
    return out


def wait_until(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def has_ended(process):
    """A process is a zombie once its main thread ends, but holds its locks until the last does."""
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    return True


def steps_logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def habitat_python():
    return os.environ.get("ONAV_HABITAT_PYTHON", sys.executable)


def succeeds(python, program):
    return subprocess.run([python, "-c", program], capture_output=True).returncode == 0


def run_with_habitat_lab(script, *arguments, cwd=None):
    if not succeeds(habitat_python(), "import habitat"):
        pytest.skip("habitat-lab is not installed beside habitat-sim")
    command = [habitat_python(), ROOT / "tests" / "sim" / script, *arguments]
    ran = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]


def find_python39(*modules):
    """A Python 3.9 that has NumPy 1.x and these modules, or None."""
    imports = ", ".join(["sys", "numpy", *modules])
    check = f"import {imports}; assert sys.version_info[:2] == (3, 9) and numpy.__version__ < '2'"
    if named := os.environ.get("ONAV_TEST_PYTHON39"):
        assert succeeds(named, check), f"ONAV_TEST_PYTHON39 names {named}, which fails: {check}"
        return named
    for candidate in (habitat_python(), shutil.which("python3.9")):
        if candidate and succeeds(candidate, check):
            return candidate
    return None


def python39_with_numpy1():
    python = find_python39()
    if python is None:
        pytest.skip("no Python 3.9 with NumPy 1.x: name one in ONAV_TEST_PYTHON39")
    return python


def python_for_exports():
    """Python 3.9 if there is one with onnxruntime, which Habitat's usually lacks. Or else this."""
    return find_python39("onnxruntime", "PIL", "simplejpeg") or sys.executable
