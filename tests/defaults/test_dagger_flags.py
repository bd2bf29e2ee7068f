"""How slurm/dagger.sh hands flags to sbatch. tests/slurm/ runs it on a cluster."""

import os
import subprocess

from tests.helpers import ROOT


def submit(folder, *arguments):
    """Return the script's result, and each argument that reached a stand-in for sbatch."""
    programs = {
        "onav": 'echo "stages left: train 0, collect 1"',
        "sbatch": 'printf "%s\\n" "$@" >> asked; echo 7',
    }
    for name, line in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
    (folder / "asked").write_text("")
    variables = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    command = ["bash", ROOT / "slurm" / "dagger.sh", *arguments, "--out", "my run"]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    return done, (folder / "asked").read_text().splitlines()


def test_quoted_flags_reach_sbatch_whole(tmp_path):
    train = "--comment='first try'\n  --constraint=\"a100|h100\" --output=$HOME/*"
    done, asked = submit(tmp_path, "--train", train, "--collect=--array=0-1", "--train", "-N 2")
    assert done.returncode == 0, done.stderr
    expected = ["--comment=first try", "--constraint=a100|h100", "--output=$HOME/*", "-N", "2"]
    assert asked[2:7] == expected
    assert asked.count("--array=0-1") == 1 and asked.count("my run") == 2


def test_an_open_quote_submits_nothing(tmp_path):
    done, asked = submit(tmp_path, "--collect", "--comment='first try")
    assert (done.returncode, asked) == (1, []) and "not closed" in done.stderr
