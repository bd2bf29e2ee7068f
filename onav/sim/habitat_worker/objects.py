"""Objects in a Habitat scene: a scene instance's furniture, and those that episodes insert."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import habitat_sim
import magnum as mn

_STATIC = habitat_sim.physics.MotionType.STATIC
_AFTER_THE_STAGES_IDS = 1 << 17
"""This is also clear of Habitat-Web's inserted objects, which count from 1 << 16."""


def as_quaternion(rotation: list[float]) -> Any:
    quaternion = mn.Quaternion(mn.Vector3(*rotation[:3]), rotation[3])
    return quaternion if quaternion.is_normalized() else quaternion.normalized()


def has_articulated(scene: str) -> bool:
    if not scene.endswith(".scene_instance.json"):
        return False
    return bool(json.loads(Path(scene).read_bytes()).get("articulated_object_instances"))


def _furniture(sim: Any) -> list[Any]:
    pieces = []
    for manager in (sim.get_rigid_object_manager(), sim.get_articulated_object_manager()):
        pieces += manager.get_objects_by_handle_substring().values()
    return sorted(pieces, key=lambda piece: piece.object_id)


def hold_still(sim: Any) -> None:
    """Make all furniture static, since Habitat takes no other objects into a navmesh."""
    for piece in _furniture(sim):
        piece.motion_type = _STATIC


def number_furniture(sim: Any, stage_is_annotated: bool) -> list[dict[str, Any]]:
    """Draw each piece with an id of its own. Habitat would draw its category's."""
    categories = {} if stage_is_annotated else _lexicon(sim)
    described = []
    for piece in _furniture(sim):
        if stage_is_annotated:
            instance_id = piece.object_id + _AFTER_THE_STAGES_IDS
            written_ids = []
        else:
            instance_id = piece.object_id
            # Before habitat-sim 0.3.1 objects counted from 0, and since then from 1.
            written_ids = [piece.object_id, piece.object_id - 1]
        configured = getattr(piece.creation_attributes, "semantic_id", 0)
        if configured:
            written_ids.append(configured)
        for node in piece.visual_scene_nodes:
            node.semantic_id = instance_id
        described.append(
            {
                "instance_id": instance_id,
                "handle": piece.handle,
                "written_ids": written_ids,
                "position": list(piece.translation),
                "label": categories.get(configured) or piece.handle.rpartition("_:")[0],
            }
        )
    return described


def _lexicon(sim: Any) -> dict[int, str]:
    """Return the categories that HSSD's or ReplicaCAD's objects name by number. 0 means none."""
    listed = sim.semantic_scene.categories if sim.semantic_scene is not None else []
    return {number: each.name() for number, each in enumerate(listed) if number and each}


def add_object(sim: Any, placed: dict[str, Any]) -> int | None:
    """Insert an object as Habitat-Web does. Return Habitat's number for it, if it loads."""
    templates = sim.get_object_template_manager()
    template = templates.create_template(placed["template"], False)
    if template is None:
        return None
    template.scale = mn.Vector3(placed["scale"])
    number = templates.register_template(template, f"{placed['template']} at {placed['scale']}")
    if number < 0:
        return None
    added = sim.get_rigid_object_manager().add_object_by_template_id(number)
    if added is None:
        return None
    added.semantic_id = placed["id"]
    added.translation = mn.Vector3(*placed["position"])
    added.rotation = as_quaternion(placed["rotation"])
    added.motion_type = _STATIC
    return int(added.object_id)
