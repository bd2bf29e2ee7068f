"""Pack a robot's recordings: python data_tools/robot_recording.py OUT [RECORDING.npz ...]

Each file holds `rgb`, `depth` (metres), `poses` (x, y, yaw), `actions` and `goal`.
With no file, a made-up drive toward a wall stands in for one.
"""

import argparse
from typing import Any

import numpy as np

import onav


def made_up_recording() -> dict[str, Any]:
    actions = ["MOVE_FORWARD"] * 6 + ["TURN_LEFT", "STOP"]
    x = 0.25 * np.array([0, 1, 2, 3, 4, 5, 6, 6])
    yaw = np.radians([0, 0, 0, 0, 0, 0, 0, 30])
    return {
        "goal": "chair",
        "actions": actions,
        "poses": np.column_stack([x, np.zeros_like(x), yaw]),
        "rgb": np.full((len(actions), 48, 64, 3), 128, np.uint8),
        "depth": np.ones((len(actions), 48, 64)) * (3 - x)[:, None, None],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("files", nargs="*")
    out, files = vars(parser.parse_args()).values()
    # `like` may also be a policy, to make data for fine-tuning it.
    with onav.DemonstrationWriter(out, like="tiny-transformer") as writer:
        for recording in map(np.load, files) if files else [made_up_recording()]:
            writer.add(
                goal=str(recording["goal"]),
                actions=recording["actions"],
                poses=recording["poses"],
                rgb=recording["rgb"],
                depth=recording["depth"],
            )
    print(onav.inspect(out)["episodes"], "demonstration(s) in", out)
