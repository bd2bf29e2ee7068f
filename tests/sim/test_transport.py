import ast
import subprocess
from pathlib import Path

import numpy as np
import pytest

from onav.sim.habitat_worker import wire
from tests.helpers import python39_with_numpy1

WORKER = Path(wire.__file__).parent
ECHO = """
import pathlib, sys, wire
for path in pathlib.Path().glob("*.py"):
    compile(path.read_text(), str(path), "exec")
message = wire.receive(sys.stdin.buffer)
wire.send(sys.stdout.buffer, {**message, "flipped": message["rgb"][::-1, :, :3]})
"""


def test_arrays_cross_to_python_3_9_with_numpy_1_and_back():
    message = {
        "rgb": np.arange(480 * 640 * 4, dtype=np.uint8).reshape(480, 640, 4),
        "depth": np.float32([[0.1, np.inf]]),
        "none": np.zeros((0, 3), np.uint32),
        "distance": float("inf"),
        "name": "é",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([python39_with_numpy1(), "-B", "-c", ECHO], cwd=WORKER, **pipes) as child:
        wire.send(child.stdin, message)
        reply = wire.receive(child.stdout)
        with pytest.raises(EOFError):
            wire.receive(child.stdout)
    for name, sent in {**message, "flipped": message["rgb"][::-1, :, :3]}.items():
        np.testing.assert_array_equal(reply[name], sent, strict=True)


def test_the_worker_is_python_3_9_and_never_imports_onav():
    for path in WORKER.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "onav" not in ast.unparse(node)
