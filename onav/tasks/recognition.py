"""Telling a file's task from its episodes, and choosing the protocol that fits it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from onav.spec.protocol import SMALL_CAMERA_PROTOCOL, Protocol, load_protocol
from onav.support.errors import OnavError, log
from onav.support.settings import convert
from onav.tasks.benchmarks import has_same_rules, is_in_a_benchmarks_scene, objectnav_protocols
from onav.tasks.raw_file import RawFile


class _Known(NamedTuple):
    """One of onav's tasks, with its benchmark's protocol and that of generated houses."""

    class_path: str
    benchmark: str
    in_houses: str


TASKS = {
    "objectnav": _Known("onav.ObjectNav", SMALL_CAMERA_PROTOCOL, SMALL_CAMERA_PROTOCOL),
    "pointnav": _Known("onav.PointNav", "pointnav", "houses-pointnav"),
    "imagenav": _Known("onav.ImageNav", "imagenav", "houses-imagenav"),
    "instance-imagenav": _Known(
        "onav.InstanceImageNav", "instance-imagenav", "houses-instance-imagenav"
    ),
    "vln": _Known("onav.VLN", "r2r", "houses-vln"),
}
_OTHER_TASKS = {
    "tasks": "GOAT, whose episodes have several goals in a row",
    "instructions": "GOAT's LanguageNav",
    "question": "embodied question answering",
    "rigid_objs": "rearrangement",
}
"""Each key is a field that only that task's episodes have."""
_OF_STREAMVLN = {"video", "instructions", "actions"}
_OF_AN_OBJECT = {"view_points", "object_id", "object_category"}


class OtherTask(OnavError):
    """A file's episodes are of a task that no protocol on offer is for."""

    held: str
    offered: str


def task_name(protocol: Protocol) -> str | None:
    """Return the name of the protocol's task among TASKS, or None for a task of the user's."""
    if not protocol.task:
        return "objectnav"
    class_path = protocol.task.get("class_path")
    return next((name for name, known in TASKS.items() if known.class_path == class_path), None)


def _stated_protocol(file: RawFile) -> Protocol | None:
    """Return the protocol that onav made the file for. A file never names a user's class."""
    if file.stated_protocol is None:
        return None
    protocol = convert(file.stated_protocol, Protocol, f"{file.path}: onav_protocol")
    return protocol if task_name(protocol) else None


def to_state(protocol: Protocol) -> dict[str, Any]:
    """Return the top-level entry by which a file names its protocol. ObjectNav's name none."""
    if task_name(protocol) in (None, "objectnav"):
        return {}
    return {"onav_protocol": _in_full(protocol)}


def _in_full(value: Any) -> Any:
    """Spell out every field. msgspec omits defaults by identity, which a worker's copy loses."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {key: _in_full(item) for key, item in value.items()}
    return value


def _possible_tasks(file: RawFile) -> list[str]:
    """Return the tasks that the first episode's fields allow, with the likeliest first."""
    fields = {name: value for name, value in file.loosely(0).items() if value is not None}
    instruction = fields.get("instruction")
    other = next((task for field, task in _OTHER_TASKS.items() if field in fields), None)
    if fields.keys() >= _OF_STREAMVLN:
        raise OnavError(
            f"{file.path} holds StreamVLN's annotations, which go with frames and not with scenes. "
            f"Read them with `onav import streamvln {file.path.parent} --out DIR`."
        )
    if other:
        raise OnavError(
            f"{file.path} holds episodes of {other}. onav has no such task: it knows "
            f"{', '.join(TASKS)}, and any that you write as an onav.Task."
        )
    if "goal_image_id" in fields:
        return ["instance-imagenav"]
    if isinstance(instruction, dict):
        return ["vln"]
    if "object_category" not in fields and _begins_with_a_point(fields.get("goals")):
        return ["pointnav", "imagenav"]
    return ["objectnav"]


def _begins_with_a_point(goals: object) -> bool:
    if not (isinstance(goals, list) and goals and isinstance(goals[0], dict)):
        return False
    return not any(goals[0].get(field) for field in _OF_AN_OBJECT)


def recognise(file: RawFile) -> list[str]:
    """Return the tasks that the file may be for. PointNav's and ImageNav's look the same."""
    possible = _possible_tasks(file)
    stated = _stated_protocol(file)
    return [name for name in possible if stated and task_name(stated) == name] or possible


def benchmarks_of(file: RawFile, task: str | None) -> list[str]:
    """Name the protocols that the file's benchmark runs `task` under. onav's files have none."""
    if task is None or file.stated_protocol is not None:
        return []
    if task == "objectnav":
        return objectnav_protocols(file)
    if is_in_a_benchmarks_scene(file):
        return [_official_protocol(file, task)]
    return []


def _official_protocol(file: RawFile, task: str) -> str:
    if task == "vln" and file.language(0):
        return "rxr"
    return TASKS[task].benchmark


def fitting_protocol(file: RawFile, offered: Sequence[Protocol] | None) -> Protocol:
    """Return the one of `offered` that is for the file's task.

    None stands for a user who named no protocol. The file then gets its own or its benchmark's, and
    is refused if that is in doubt. With an empty list it is only to be read, under its likeliest.
    """
    if offered:
        return _one_of(offered, file)
    tasks = recognise(file)
    stated = _stated_protocol(file)
    if stated:
        return stated
    names = _usual_protocols(file, tasks)
    if offered is None and len(names) > 1:
        raise OnavError(
            f"{file.path} holds {' or '.join(tasks)} episodes, and does not say which "
            f"rules they are played under. Name them: {_as_options(names)}."
        )
    return load_protocol(names[0])


def _usual_protocols(file: RawFile, tasks: Sequence[str]) -> list[str]:
    names = []
    for task in tasks:
        names += benchmarks_of(file, task) or [_official_protocol(file, task)]
    return names


def _as_options(names: Sequence[str]) -> str:
    return " or ".join(f"--protocol {name}" for name in names)


def _one_of(offered: Sequence[Protocol], file: RawFile) -> Protocol:
    own = [protocol for protocol in offered if task_name(protocol) is None]
    if own and len(offered) == 1:
        return own[0]
    possible = _possible_tasks(file)
    meant = recognise(file)
    for names in (meant, possible):
        # Of two protocols for one task, the first counts.
        fitting = {task_name(each): each for each in reversed(offered) if task_name(each) in names}
        if len(fitting) == 1 and not own:
            name, protocol = fitting.popitem()
            if name not in meant:
                log.warning(f"{file.path} was made for {meant[0]}, and is played as {name}.")
            return protocol
    options = _suggested_options(file, meant)
    if fitting or own:
        raise OnavError(
            f"{file.path} holds {' or '.join(meant)} episodes, and does not say more. Name their "
            f"task through its protocol, such as {options}."
        )
    held = " or ".join(meant)
    tasks = " and ".join(str(task_name(each)) for each in offered)
    error = OtherTask(
        f"{file.path} holds {held} episodes, and the protocol is for {tasks}. Use {options}, or "
        f"give yours `task: {{class_path: {TASKS[meant[0]].class_path}}}`."
    )
    error.held = held
    error.offered = tasks
    raise error


def _suggested_options(file: RawFile, tasks: Sequence[str]) -> str:
    stated = _stated_protocol(file)
    if stated is None:
        return _as_options(_usual_protocols(file, tasks))
    known = TASKS[tasks[0]]
    for name in (known.benchmark, known.in_houses):
        if load_protocol(name) == stated:
            return f"--protocol {name}"
    return "--protocol FILE, as when they were made"


def refuse_rules_of_houses(protocol: Protocol, benchmarks: Sequence[str]) -> None:
    """Refuse to give a benchmark the rules of generated houses only because a policy has them."""
    task = task_name(protocol)
    if task is None or not benchmarks:
        return
    if any(has_same_rules(protocol, load_protocol(name)) for name in benchmarks):
        return
    in_houses = TASKS[task].in_houses
    if has_same_rules(protocol, load_protocol(in_houses)):
        raise OnavError(
            f"The policy has the body and rules of {in_houses}, and these are a benchmark's "
            f"episodes, which have others. For theirs, give {_as_options(benchmarks)}, with "
            f"--insist. For its own, name its protocol, such as --protocol {in_houses}."
        )
