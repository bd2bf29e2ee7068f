"""Telling a file's task from its episodes, and choosing the protocol that fits it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from onav.spec.protocol import SMALL_CAMERA_PROTOCOL, Protocol, load_protocol
from onav.support.errors import OnavError, log
from onav.support.settings import convert
from onav.tasks.episode_file import EpisodeFile


class _Known(NamedTuple):
    class_path: str
    benchmark: str
    """The protocol for files that name none."""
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
"""By a field that only their episodes have."""
_OF_AN_OBJECT = {"view_points", "object_id", "object_category"}


def task_name(protocol: Protocol) -> str | None:
    """None for a task of the user's."""
    class_path = protocol.task.get("class_path") if protocol.task else "onav.ObjectNav"
    return next((name for name, known in TASKS.items() if known.class_path == class_path), None)


def _stated_protocol(file: EpisodeFile) -> Protocol | None:
    """What onav made the file for. A data file never gets to name a class of the user's."""
    if file.stated_protocol is None:
        return None
    protocol = convert(file.stated_protocol, Protocol, f"{file.path}: onav_protocol")
    return protocol if task_name(protocol) else None


def to_state(protocol: Protocol) -> dict[str, Any]:
    """The top-level entry by which a file names its protocol. ObjectNav's files name none."""
    is_plain = task_name(protocol) in (None, "objectnav")
    return {} if is_plain else {"onav_protocol": _in_full(protocol)}


def _in_full(value: Any) -> Any:
    """msgspec leaves out defaults by identity, and so keeps them once a worker has a copy."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    return {key: _in_full(x) for key, x in value.items()} if isinstance(value, dict) else value


def _possible_tasks(file: EpisodeFile) -> list[str]:
    """The likeliest first."""
    fields = {name: value for name, value in file.loosely(0).items() if value is not None}
    instruction, goals = fields.get("instruction"), fields.get("goals")
    other = next((task for field, task in _OTHER_TASKS.items() if field in fields), None)
    if isinstance(instruction, dict) and instruction.get("language"):
        other = "RxR"
    if other:
        raise OnavError(
            f"{file.path} holds episodes of {other}. onav has no such task: it knows "
            f"{', '.join(TASKS)}, and any that you write as an onav.Task."
        )
    if "goal_image_id" in fields:
        return ["instance-imagenav"]
    if isinstance(instruction, dict):
        return ["vln"]
    first = goals[0] if isinstance(goals, list) and goals else None
    is_point = isinstance(first, dict) and not any(map(first.get, _OF_AN_OBJECT))
    return (
        ["pointnav", "imagenav"] if is_point and "object_category" not in fields else ["objectnav"]
    )


def recognise(file: EpisodeFile) -> list[str]:
    """The tasks that the file may be for. PointNav's and ImageNav's look the same."""
    return _narrowed(_possible_tasks(file), _stated_protocol(file))


def _narrowed(possible: list[str], stated: Protocol | None) -> list[str]:
    return [name for name in possible if stated and task_name(stated) == name] or possible


def fitting_protocol(file: EpisodeFile, offered: Sequence[Protocol]) -> Protocol:
    """The one of `offered` that is for the file's task.

    The default protocol alone stands for no preference, and gives way to the file's own or its
    benchmark's. With none offered, an ambiguous file is read as its likeliest task.
    """
    own = [protocol for protocol in offered if task_name(protocol) is None]
    if own and len(offered) == 1:
        return own[0]
    possible, stated = _possible_tasks(file), _stated_protocol(file)
    meant = _narrowed(possible, stated)
    for names in (meant, possible):
        fitting = {task_name(each): each for each in reversed(offered) if task_name(each) in names}
        if len(fitting) == 1 and not own:
            name, protocol = fitting.popitem()
            if name not in meant:
                log.warning(f"{file.path} was made for {meant[0]}, and is played as {name}.")
            return protocol
    has_no_preference = list(offered) == [load_protocol(SMALL_CAMERA_PROTOCOL)]
    if not offered or (has_no_preference and len(meant) == 1):
        benchmark = TASKS[meant[0]].benchmark
        if offered:
            source = "the one that they were made for" if stated else benchmark
            log.info(f"{file.path} holds {meant[0]} episodes, so the protocol is {source}.")
        return stated or load_protocol(benchmark)
    options = " or ".join(f"--protocol {TASKS[name].benchmark}" for name in meant)
    if stated:
        made_for = (n for n in TASKS[meant[0]][1:] if load_protocol(n) == stated)
        options = f"--protocol {next(made_for, 'FILE, as when they were made')}"
    if has_no_preference or fitting or own:
        raise OnavError(
            f"{file.path} holds {' or '.join(meant)} episodes, and does not say more. Name their "
            f"task through its protocol, such as {options}."
        )
    raise OnavError(
        f"{file.path} holds {' or '.join(meant)} episodes, and the protocol is for "
        f"{' and '.join(str(task_name(each)) for each in offered)}. Use {options}, or give yours "
        f"`task: {{class_path: {TASKS[meant[0]].class_path}}}`."
    )
