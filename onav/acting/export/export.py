"""`onav export`."""

import importlib
import inspect
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from onav.acting.agent import goal_table_of
from onav.acting.export.checking import check_export
from onav.acting.export.graph import ActingStep, as_onnx
from onav.acting.export.graph_inputs import layout_of
from onav.acting.known_goals import ANY_OTHER_GOAL
from onav.acting.options import acting_options
from onav.formats.hub import local_policy
from onav.formats.migrate import is_former_runner
from onav.jobs.outputs import Output, code_sources
from onav.policies.building import code_of_policy
from onav.policies.saved import SavedPolicy, load_policy
from onav.spec.acting_options import ActingOptions
from onav.spec.actions import Action
from onav.spec.sensors import EXACT_ODOMETRY
from onav.support.errors import OnavError, log
from onav.support.extras import require_extra
from onav.support.files import pretty_json, write_bytes
from onav.support.process_state import public_function
from onav.support.sharing import shareable
from onav.support.trust import honours_trust_code
from onav.tasks.task import task_of

_VERSION = 3
_GRAPH = "policy.onnx"
_RUNNER = "onav_agent.py"
_CARD = "agent.json"
_OWN_IMPORT = re.compile(r"^from (onav\.\S+) import .*\n", re.MULTILINE)


@public_function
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

    Returns the largest difference from the policy's proposals, and the milliseconds of an action.

    Args:
        policy: A policy folder, a run, a checkpoint or an `hf://` name.
        out: The folder to write.
        goal_table: The episode file whose goal ids the agent will be given, or its table.
        sample: Whether the agent samples actions, and does not take the likeliest.
        temperature: The temperature of `sample`, which is 1 by default. Lower is nearer to greedy.
        mask_blocked: Whether a blocked action is never repeated. By default it is not, if blocked
            steps were removed from the training data.
        odometry_tolerance: A step that changes the pose by at most so many metres and radians is
            blocked.
        compress_frames: Whether frames pass through the lossy codec that the training data did. By
            default they do.
        insist: Let the agent take goals that the policy never learned.
        agent_options: The options of the policy's own `choose_actions`. The graph holds them.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
    """
    require_extra("export", "onav export", "onnx", "onnxscript", "onnxruntime")
    path = local_policy(policy, trust_code)
    output = Output(out, "export", [path])
    saved = load_policy(path)
    acting = acting_options(
        saved.card,
        saved.build(),
        sample=sample,
        temperature=temperature,
        mask_blocked=mask_blocked,
        odometry_tolerance=odometry_tolerance,
        compress_frames=compress_frames is not False,
        agent_options=agent_options,
    )
    table = goal_table_of(goal_table, saved)
    settings: dict[str, Any] = {"acting": acting.shared(), "goal_table": table}
    if insist:
        settings["insist"] = True
    code = code_of_policy(saved.card) | saved.card.inputs.code()
    sources = {"policy": saved.fingerprint} | code_sources(code)
    if not output.is_blank:
        output.claim(settings, sources)

    found = _files_in(output.folder)
    is_finished = _GRAPH in found and _CARD in found
    files = found | {_RUNNER: _runner_for(output.folder, found.get(_RUNNER), is_finished)}
    try:
        step = ActingStep(saved, acting, insist)
        if not is_finished:  # The card describes the graph, so the two are made together.
            log.info("Tracing the acting step")
            files[_GRAPH] = as_onnx(step)
            files[_CARD] = pretty_json(_card(saved, step, acting, table))
        measured = check_export(files, saved, step, acting)
    except OnavError as error:
        reason = str(error).rstrip(".")
        if is_finished:
            raise OnavError(f"{out} is damaged: {reason}. Delete it, and export again.") from None
        raise OnavError(f"{policy} cannot be exported: {reason}. Use onav.load_agent.") from None

    if files == found:
        log.info(f"{out} is already complete.")
    output.claim(settings, sources, starts_anew=not found)
    output.remove_drafts()
    for name in _order_of_writing(found):
        if files[name] != found.get(name):
            write_bytes(output.folder / name, files[name])
    return measured


def _files_in(folder: Path) -> dict[str, bytes]:
    names = [name for name in (_RUNNER, _GRAPH, _CARD) if (folder / name).exists()]
    return {name: (folder / name).read_bytes() for name in names}


def _order_of_writing(found: Mapping[str, bytes]) -> list[str]:
    """Replace files before adding any, so that a mix of two attempts never looks finished."""
    return sorted((_RUNNER, _GRAPH, _CARD), key=lambda name: name not in found)


def _runner_for(folder: Path, found: bytes | None, is_finished: bool) -> bytes:
    """Return the onav_agent.py that a folder should have. One that was edited stays."""
    runner = _standalone_runner()
    if found is None or found == runner or (is_former_runner(found) and not is_finished):
        return runner
    log.warning(
        f"{folder / _RUNNER} is not this release's, and stays unchecked. Delete it for that."
    )
    return found


def _standalone_runner() -> bytes:
    """Return onav_agent.py with the code of onav's modules in place of their imports."""

    def code_of_module(found: re.Match[str]) -> str:
        module = inspect.getsource(importlib.import_module(found[1]))
        _, code = module.split("from __future__ import annotations\n")
        return f"{code.lstrip()}\n\n"

    runner = Path(__file__).with_name(_RUNNER).read_text()
    return _OWN_IMPORT.sub(code_of_module, runner).encode()


def _card(
    saved: SavedPolicy, step: ActingStep, acting: ActingOptions, table: Mapping[str, int] | None
) -> dict[str, Any]:
    """Return the content of agent.json."""
    protocol = saved.card.inputs.protocol
    task = task_of(protocol)
    allowed = saved.card.allowed_actions(task.actions)
    sources = protocol.frame_sources
    goals = step.policy.spec.goals
    chosen = {name: getattr(acting, name) for name in ActingOptions.always_stored}
    card: dict[str, Any] = {
        "format": "onav-export",
        "version": _VERSION,
        "policy": saved.fingerprint,
        "acting": chosen | {"seed": 0, "goal_table": table},
        "agent_options": acting.shared().agent_options,
        "goals": goals,
        "task_goal": task.goal_name,
        "forbidden_actions": [int(action) for action in Action if action not in allowed],
        "most_steps": None if step.policy.recurrent else step.policy.spec.max_steps,
        "reads_pose": step.reads_pose,
        "frames": {name: sources[name].modality for name in step.observed if name in sources},
        "observations": {name: layout_of(blank) for name, blank in step.observed.items()},
        "graph_inputs": {name: each.description() for name, each in step.prepared.items()},
        "libraries": {name: metadata.version(name) for name in ("pillow", "simplejpeg")},
        "memory": {name: layout_of(part.numpy()) for name, part in step.blank_memory().items()},
        "proposal": {"output": step.output_name, "steps": step.steps_proposed},
        "protocol": shareable(protocol),
    }
    if max(step.policy.look_strides) > 1:
        card["proposal"]["skips_steps"] = True
    if step.policy.noise_shape:
        card["noise"] = step.policy.noise_shape
    if ANY_OTHER_GOAL in goals:
        card["any_other_goal"] = goals.index(ANY_OTHER_GOAL)
    else:
        card["unknown_goals"] = list(filter(step.known.objection_to, goals))
    if step.reads_height:
        card["height"] = saved.card.height
    return card
