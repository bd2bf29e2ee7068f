"""`onav export`."""

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onav.acting.agent import Agent, goal_table_of
from onav.acting.export.graph import ActingStep, as_onnx
from onav.acting.known_goals import ANY_OTHER_GOAL
from onav.acting.options import acting_options
from onav.acting.proposals import proposed
from onav.formats.hub import local_policy
from onav.jobs.outputs import Output, code_sources
from onav.policies.building import code_of_policy
from onav.policies.saved import SavedPolicy, load_policy
from onav.spec.acting_options import ActingOptions
from onav.spec.actions import Action
from onav.spec.sensors import EXACT_ODOMETRY
from onav.spec.streams import HEIGHT
from onav.support.errors import OnavError, log, reason_of
from onav.support.extras import require_extra
from onav.support.files import pretty_json, write_bytes
from onav.support.process_state import restores_process_state
from onav.support.sharing import shareable
from onav.support.trust import honours_trust_code
from onav.tasks.task import task_of

_FILES = _GRAPH, _RUNNER, _CARD = ("policy.onnx", "onav_agent.py", "agent.json")
_CHECKED_STEPS, _TOLERANCE = 24, 0.01


@restores_process_state
@honours_trust_code
def export(
    policy: str | Path,
    out: str | Path,
    *,
    goal_table: Mapping[str, int] | str | Path | None = None,
    sample: bool = False,
    temperature: float | None = None,
    mask_blocked: bool | None = None,
    odometry_tolerance: float = EXACT_ODOMETRY,
    compress_frames: bool | None = None,
    insist: bool = False,
    agent_options: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Write a policy's acting step as ONNX, with an agent that runs it without torch.

    Returns the largest difference from the policy's logits, and the milliseconds of an action.

    Args:
        policy: A policy folder, a run, a checkpoint or an `hf://` name.
        out: The folder to write.
        goal_table: The episode file whose goal ids the agent will be given, or its table.
        sample: Whether the agent samples actions, and does not take the likeliest.
        temperature: With `sample`, below 1 is nearer to greedy. By default 1.
        mask_blocked: Whether a blocked action is never repeated. By default, if blocked steps were
            removed from the training data.
        odometry_tolerance: A step that changes the pose by at most so many metres and radians is
            blocked.
        compress_frames: Whether frames pass through the lossy codec that the training data did. By
            default they do.
        insist: Let the agent take goals that the policy never learned.
        agent_options: The options of the policy's own `choose_actions`. The graph holds them.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
    """
    require_extra("export", "onav export", "onnx", "onnxscript", "onnxruntime")
    path, compress_frames = local_policy(policy, trust_code), compress_frames is not False
    output, saved = Output(out, "export", [path]), load_policy(path)
    acting = acting_options(
        saved.card,
        saved.build(),
        sample=sample,
        temperature=temperature,
        mask_blocked=mask_blocked,
        odometry_tolerance=odometry_tolerance,
        compress_frames=compress_frames,
        agent_options=agent_options,
    )
    table = goal_table_of(goal_table, saved)
    settings: dict[str, Any] = {"acting": acting.shared(), "goal_table": table}
    if insist:
        settings["insist"] = True
    sources = {"policy": saved.fingerprint} | code_sources(
        code_of_policy(saved.card) | saved.card.inputs.code()
    )
    if not output.is_blank:
        output.claim(settings, sources)
    runner = Path(__file__).with_name(_RUNNER).read_bytes()
    kept = {name: file.read_bytes() for name in _FILES if (file := output.folder / name).exists()}
    if kept.get(_RUNNER, runner) != runner:
        log.warning(
            f"{out}/{_RUNNER} is not this release's, and stays unchecked. Delete it for that."
        )
    try:
        step = ActingStep(saved, acting, insist)
        files = {_RUNNER: runner, _CARD: pretty_json(_card(saved, step, acting, table))} | kept
        if _GRAPH not in files:
            log.info("Tracing the acting step")
            files[_GRAPH] = as_onnx(step)
        measured = _check(files, saved, step, acting)
    except OnavError as error:
        if kept:
            raise OnavError(f"{out} is damaged: {error}. Delete it, and export again.") from None
        raise OnavError(f"{policy} cannot be exported: {error}. Use onav.load_agent.") from None
    if kept == files:
        log.info(f"{out} is already complete.")
    output.claim(settings, sources, starts_anew=not kept)
    output.remove_drafts()
    for name in files.keys() - kept.keys():
        write_bytes(output.folder / name, files[name])
    return measured


def _layouts(arrays: Mapping[str, np.ndarray]) -> dict[str, dict[str, Any]]:
    return {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in arrays.items()}


def _card(
    saved: SavedPolicy, step: ActingStep, acting: ActingOptions, table: Mapping[str, int] | None
) -> dict[str, Any]:
    protocol, inputs = saved.card.inputs.protocol, step.blank_inputs()
    task, sources = task_of(protocol), protocol.frame_sources
    chosen = {name: getattr(acting, name) for name in ActingOptions.always_stored}
    card = {
        "format": "onav-export",
        "version": 1,
        "policy": saved.fingerprint,
        "acting": chosen | {"seed": 0, "goal_table": table},
        "goals": step.policy.spec.goals,
        "task_goal": task.goal_name,
        "forbidden_actions": [int(action) for action in Action if action not in task.actions],
        "most_steps": None if step.policy.recurrent else step.policy.spec.max_steps,
        "reads_pose": step.reads_pose,
        "frames": {name: sources[name].modality for name in step.observed if name in sources},
        "observations": _layouts(step.observed),
        "memory": _layouts({n: x.numpy() for n, x in inputs.items() if n.startswith("memory_")}),
        "protocol": shareable(protocol),
    }
    goals = step.policy.spec.goals
    if ANY_OTHER_GOAL in goals:
        card["any_other_goal"] = goals.index(ANY_OTHER_GOAL)
    elif unknown := list(filter(step.known.objection_to, goals)):
        card["unknown_goals"] = unknown
    if step.reads_height:
        card["height"] = saved.card.height
    if saved.card.height == "required":
        card["version"] = 2
    steps_proposed = proposed(step.first_proposal).shape[1]
    if step.output_name != "logits" or steps_proposed > 1:
        card["version"] = 3
        card["proposal"] = {"output": step.output_name, "steps": steps_proposed}
    if acting.agent_options:
        card["agent_options"] = acting.shared().agent_options
    return card


def _made_up(blank: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Patches and noise for a picture. An integer reading stays 0, as it may be a class."""
    if blank.ndim < 3:
        return random.random(blank.shape).astype(blank.dtype)
    height, width, _ = blank.shape
    patches = random.random(blank.shape)[np.arange(height) // 11][:, np.arange(width) // 13]
    picture = 0.9 * patches + 0.1 * random.random(blank.shape)
    return np.asarray(picture * (255 if blank.dtype == np.uint8 else 1), blank.dtype)


def _check(
    files: Mapping[str, bytes], saved: SavedPolicy, step: ActingStep, acting: ActingOptions
) -> dict[str, Any]:
    """Both agents go through a made-up episode, with the same actions."""
    from onav.acting.export import onav_agent

    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        try:
            exported = onav_agent.Agent(folder, mask_blocked=False, sample=False)
        except Exception as error:  # onnxruntime's errors share no base class.
            raise OnavError(f"its agent does not load ({reason_of(error)})") from None
    greedily = ActingOptions(
        compress_frames=acting.compress_frames, agent_options=acting.agent_options
    )
    agent = Agent(saved, greedily, None, torch.device("cpu"), 0)
    random, pose, episode = np.random.default_rng(0), np.zeros(3), []
    for number in range(min(_CHECKED_STEPS, saved.card.inputs.max_steps)):
        seen = {name: _made_up(blank, random) for name, blank in step.observed.items()}
        seen[HEIGHT] = np.array([3 * np.sin(number / 4)])  # Upstairs, and down again.
        episode.append(seen | {"gps": pose[:2], "compass": pose[2:]})
        pose = pose + random.normal(0, 0.2, 3)
    goal = exported.card["task_goal"] or agent.goals[-1]
    agent.reset(goal)
    exported.reset(goal)
    seconds, actions, logits = [], [], []
    for seen in episode:
        started = time.perf_counter()
        actions.append(exported.act(seen))
        seconds.append(time.perf_counter() - started)
        logits.append(exported.logits)
    largest = 0.0
    for seen, action, found in zip(episode, actions, logits, strict=True):
        own_action = agent.act(seen)
        if step.output_name == "actions":
            if own_action != action:
                raise OnavError("the graph's actions differ from the policy's")
            continue
        agent._runner.overrule(0, action)
        allowed = np.isfinite(found)
        largest = max(largest, np.abs(found[allowed] - agent._runner.proposed(0)[allowed]).max())
    if not largest < _TOLERANCE:
        raise OnavError(f"the graph's logits differ from the policy's by {largest:.2g}")
    return {
        "largest_difference_in_logits": float(largest),
        "milliseconds_per_action": 1000 * float(np.median(seconds)),
    }
