"""Refusing a mesh that Habitat would read on its side or far too large, with what mends it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from onav.scenes.upright import true_up
from onav.scenes.voxels import Direction
from onav.sim.scene_configs import STAGE, beside, config_beside
from onav.sim.scene_files import BadScene, SceneFiles
from onav.sim.stage import Stage, stage_of
from onav.support import limits

_FRONTS = {
    Direction(0, 1): [0, 1, 0],
    Direction(0, -1): [0, 1, 0],
    Direction(1, 1): [0, 0, -1],
    Direction(1, -1): [1, 0, 0],
    Direction(2, 1): [0, 1, 0],
    Direction(2, -1): [0, -1, 0],
}
"""Each up has this front. Habitat turns a mesh wrongly if that takes half a turn about its up."""
_PLY_HEADER_BYTES = 1 << 14
_VOUCHED = {"user_defined": {"upright": True}}


def check_mesh(scene: SceneFiles) -> None:
    """Raise BadScene for a mesh that is too large or is not upright.

    Scene instances pass. A mesh that its config tilts or vouches for is only measured.
    """
    stage = stage_of(scene)
    if stage is None:
        return
    if stage.mesh != scene.file and config_beside(stage.mesh, STAGE) == stage.config:
        raise BadScene(
            f"Habitat reads {stage.config} for {scene.file.name} too, and so would draw "
            f"{stage.mesh.name} in its place. Give the two meshes different names up to the dot."
        )
    triangles = _read_triangles(stage.mesh)
    if triangles is None:
        return
    _check_size(triangles, stage.mesh)
    if _is_vouched_for(stage):
        return
    stated = stage.rotation[1].tolist()
    assumed = next((up for up in _FRONTS if up.vector == stated), None)
    if assumed is None:
        return
    up = true_up(triangles, assumed)
    if up == assumed:
        return
    fault = "is upside down" if up == assumed.opposite else "lies on its side"
    raise BadScene(
        f"{stage.mesh} {fault}: it is {up.name}-up, and is read as {assumed.name}-up. "
        f"{_cure(stage, up)} If it is upright as it is, give it a stage config with its present "
        f"axes and {_as_settings(_VOUCHED)}."
    )


def _check_size(triangles: np.ndarray, mesh: Path) -> None:
    corners = triangles.reshape(-1, 3)
    size = np.subtract(*np.quantile(corners, (0.99, 0.01), axis=0))
    _, width, length = np.sort(np.ptp(corners, axis=0)).tolist()
    try:
        limits.SCENE_THICKNESS.check(size.min(), "Its shortest side")
        limits.SCENE_AREA.check(width * length, "Its area")
    except limits.PastLimit as error:
        shown = " by ".join(f"{side:,.0f}" for side in np.ptp(corners, axis=0))
        raise BadScene(f"{mesh} measures {shown} m. Export it in metres. {error}") from None


def _is_vouched_for(stage: Stage) -> bool:
    own = stage.settings.get("user_defined")
    return isinstance(own, dict) and own.get("upright") is True


def _read_triangles(mesh: Path) -> np.ndarray | None:
    """Return the triangles [N, 3, 3], or None, and then the simulator will say what is wrong."""
    try:
        scene = trimesh.load_scene(mesh, process=False, skip_materials=True)
        parts = [part for part in scene.dump() if isinstance(part, trimesh.Trimesh)]
        triangles = np.concatenate([part.triangles for part in parts])
    except MemoryError:
        raise
    except Exception:  # trimesh has no error type of its own.
        return None
    triangles = triangles[np.isfinite(triangles).all(axis=(1, 2))]
    if not len(triangles):
        return None
    return triangles


def _as_settings(settings: dict[str, Any]) -> str:
    return json.dumps(settings)[1:-1]


def _cure(stage: Stage, up: Direction) -> str:
    """Return a sentence that says how to make Habitat read the mesh with this `up`."""
    axes: dict[str, Any] = {"up": up.vector, "front": _FRONTS[up]}
    # Habitat's reader of annotations applies a PLY's axes, and then turns it from Z-up to Y-up.
    before_that_turn = {"up": _FRONTS[up], "front": up.opposite.vector}
    if stage.is_ply:
        if not _has_colours(stage.mesh):
            return "Habitat cannot turn a PLY without colours, so export it Y-up, or as an OBJ."
        axes = {"render_asset_type": "semantic"} | before_that_turn
    elif beside(stage.mesh, "_semantic.ply").is_file():
        axes |= {f"semantic_{name}": axis for name, axis in before_that_turn.items()}
    if stage.config:
        return f"In {stage.config.name}, set {_as_settings(axes)}."
    config = {"render_asset": stage.mesh.name} | axes | _annotations(stage)
    text = json.dumps(config, ensure_ascii=False)
    return f"Put {config_beside(stage.mesh, STAGE).name} beside it, with {text}."


def _has_colours(ply: Path) -> bool:
    with ply.open("rb") as stream:
        header = stream.read(_PLY_HEADER_BYTES).partition(b"end_header")[0]
    return b"red" in header.split()


def _annotations(stage: Stage) -> dict[str, Any]:
    """Return the settings that name the annotations, which only a bare mesh can do without."""
    endings = {
        "semantic_asset": (".semantic.glb", "_semantic.ply"),
        "semantic_descriptor_filename": (".semantic.txt", ".house", ".scn", "_semantic.txt"),
    }
    settings: dict[str, Any] = {}
    for name, choices in endings.items():
        for file in (beside(stage.mesh, ending) for ending in choices):
            if file.is_file():
                settings.setdefault(name, file.name)
    if stage.settings.get("has_semantic_textures"):
        settings["has_semantic_textures"] = True
    return settings
