"""Playing a made-up episode through an export and through its policy, before it is written."""

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onav.acting.agent import Agent
from onav.acting.export.graph import ActingStep
from onav.policies.saved import SavedPolicy
from onav.spec.acting_options import ActingOptions
from onav.spec.streams import HEIGHT, Arrays
from onav.support.errors import OnavError, reason_of

_CHECKED_STEPS = 24
_TOLERANCE = 0.01


def check_export(
    files: Mapping[str, bytes], saved: SavedPolicy, step: ActingStep, acting: ActingOptions
) -> dict[str, Any]:
    """Refuse files that act unlike their policy. Return the difference, and an action's time."""
    exported = _exported_agent(files)
    greedily = ActingOptions(
        compress_frames=acting.compress_frames, agent_options=acting.agent_options
    )
    agent = Agent(saved, greedily, None, torch.device("cpu"), 0)
    goal = exported.card["task_goal"] or agent.goals[-1]
    agent.reset(goal)
    exported.reset(goal)

    # The export plays first, since torch's idle threads would slow it down.
    episode = _made_up_episode(step.observed, min(_CHECKED_STEPS, saved.card.inputs.max_steps))
    seconds = []
    played = []
    for seen in episode:
        started = time.perf_counter()
        action = exported.act(seen)
        seconds.append(time.perf_counter() - started)
        played.append((seen, action, exported.logits))

    largest = 0.0
    for seen, action, logits in played:
        own_action = agent.act(seen)
        if step.output_name == "logits":
            agent._runner.overrule(0, action)
            allowed = np.isfinite(logits)
            differences = logits[allowed] - agent._runner.proposed(0)[allowed]
            largest = max(largest, np.abs(differences).max())
        elif step.output_name != "actions":
            largest = max(largest, np.abs(_as_numbers(action) - _as_numbers(own_action)).max())
        elif own_action != action:
            raise OnavError("the graph's actions differ from the policy's")
    compared = "logits" if step.output_name == "actions" else step.output_name
    if not largest < _TOLERANCE:
        raise OnavError(f"the graph's {compared} differ from the policy's by {largest:.2g}")
    return {
        f"largest_difference_in_{compared}": float(largest),
        "milliseconds_per_action": 1000 * float(np.median(seconds)),
    }


def _as_numbers(motion: Any) -> np.ndarray:
    return np.concatenate(
        [np.ravel(0 if field is None else field) for field in motion], dtype=float
    )


def _exported_agent(files: Mapping[str, bytes]) -> Any:
    """Load the files with onav's own runner, since one that is among them may be anyone's code."""
    from onav.acting.export import onav_agent  # It needs the extra that `export` has asked for.

    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        try:
            return onav_agent.Agent(folder, mask_blocked=False, sample=False)
        except Exception as error:  # onnxruntime's errors share no base class.
            raise OnavError(f"its agent does not load ({reason_of(error)})") from None


def _made_up_episode(blanks: Arrays, steps: int) -> list[Arrays]:
    random = np.random.default_rng(0)
    pose = np.zeros(3)
    episode = []
    for number in range(steps):
        seen = {name: _made_up(blank, random) for name, blank in blanks.items()}
        seen[HEIGHT] = np.array([3 * np.sin(number / 4)])  # It goes upstairs, and down again.
        episode.append(seen | {"gps": pose[:2], "compass": pose[2:]})
        pose = pose + random.normal(0, 0.2, 3)
    return episode


def _made_up(blank: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return patches and noise for a picture. An integer reading stays 0, as it may be a class."""
    if blank.ndim < 3:
        return random.random(blank.shape).astype(blank.dtype)
    height, width, _ = blank.shape
    patches = random.random(blank.shape)[np.arange(height) // 11][:, np.arange(width) // 13]
    picture = 0.9 * patches + 0.1 * random.random(blank.shape)
    if blank.dtype == np.uint8:
        picture *= 255
    return np.asarray(picture, blank.dtype)
