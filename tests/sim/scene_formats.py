"""The test flat, stored as each real dataset stores its scenes, with episodes as each writes them.

The layouts follow habitat-sim's loaders, and the episode generators of HSSD and Habitat-Web.
"""

import copy
import json
import shutil

import numpy as np
import trimesh
from PIL import Image

from onav.scenes.house_files import _glb
from onav.sim.builtin.mesh import read_mesh
from onav.sim.scene_files import SceneFiles
from tests.helpers import FLAT_DEMOS, SCENES, read_gz, write_gz

FOLDER = SCENES / "houses" / "val" / "00000-flat"
FLAT = read_mesh(SceneFiles(FOLDER / "flat.basis.glb", None))
DEMOS = read_gz(FLAT_DEMOS)
LABELS = [line.split(",") for line in (FOLDER / "flat.semantic.txt").read_text().splitlines()[1:]]
FURNITURE = {int(n): name.strip('"') for n, _, name, _ in LABELS if int(n) >= 12}
OWN_NAME = "%%CONFIG_NAME_AS_ASSET_FILENAME%%"
Z_UP, Y_UP = {"up": [0, 0, 1], "front": [0, 1, 0]}, {"up": [0, 1, 0], "front": [0, 0, -1]}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def z_up(triangles):
    return triangles[..., [0, 2, 1]] * [1, -1, 1]


def y_up_glb(triangles, colours):
    return _glb(z_up(z_up(z_up(triangles))), colours)  # _glb turns it the last quarter.


def episodes_in(scene_id, config=None, change_goal=lambda goal: None):
    content, name = copy.deepcopy(DEMOS), scene_id.rpartition("/")[2]
    goals = content["goals_by_category"]
    content["goals_by_category"] = {k.replace("flat.basis.glb", name): v for k, v in goals.items()}
    for goal in (goal for objects in goals.values() for goal in objects):
        change_goal(goal)
    for episode in content["episodes"]:
        episode["scene_id"] = scene_id
        del episode["scene_dataset_config"]
        episode.update({"scene_dataset_config": f"data/scene_datasets/{config}"} if config else {})
    return content


def write_semantic_ply(path, triangles, instances):
    vertices = np.zeros(3 * len(triangles), [("xyz", "<f4", 3), ("rgb", "u1", 3)])
    vertices["xyz"] = z_up(triangles).reshape(-1, 3)
    vertices["rgb"] = (instances.repeat(3)[:, None] * [37, 91, 53]) % 256
    faces = np.zeros(len(triangles), [("count", "u1"), ("corners", "<i4", 3), ("id", "<i4")])
    faces["count"], faces["id"] = 3, instances
    faces["corners"] = np.arange(len(vertices)).reshape(-1, 3)
    header = [
        *("ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"),
        *(f"property float {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        *(f"element face {len(faces)}", "property list uchar int vertex_indices"),
        *("property int object_id", "end_header", ""),
    ]
    write(path, "\n".join(header).encode() + vertices.tobytes() + faces.tobytes())


def mp3d(scenes):
    folder, count = scenes / "mp3d" / "flat", len(LABELS) + 1
    write(folder / "flat.glb", (FOLDER / "flat.basis.glb").read_bytes())
    write(folder / "flat.navmesh", (FOLDER / "flat.basis.navmesh").read_bytes())
    write_semantic_ply(folder / "flat_semantic.ply", FLAT.triangles, FLAT.instances)
    names = ["void", *(name.strip('"').replace(" ", "_") for _, _, name, _ in LABELS)]
    house = [
        "ASCII 1.1",
        f"H flat - 0 0 0 0 0 {count} {count} 1 0 1 0 0 0 0 0 0 0 0 9 9 3 0 0 0 0 0",
        "L 0 1 - 0 0 0 0 0 0 9 9 3 0 0 0 0 0",
        "R 0 0 0 0 b 0 0 0 0 0 0 9 9 3 0 0 0 0 0",
        *(f"C {n} {n} {name} {n} {name} 0 0 0 0 0" for n, name in enumerate(names)),
        *(f"O {n} 0 {n} 0 0 0 1 0 0 0 1 0 1 1 1 0 0 0 0 0 0 0 0" for n in range(count)),
    ]
    write(folder / "flat.house", "\n".join(house).encode() + b"\n")
    return episodes_in("mp3d/flat/flat.glb")


def _textured_annotations():
    texture = np.array([[[0, 0, 0], *(list(bytes.fromhex(row[1])) for row in LABELS)]], np.uint8)
    across = (FLAT.instances.repeat(3) + 0.5) / texture.shape[1]
    image = Image.fromarray(texture.repeat(8, axis=0).repeat(8, axis=1))
    mesh = trimesh.Trimesh(
        z_up(FLAT.triangles).reshape(-1, 3), np.arange(len(across)).reshape(-1, 3), process=False
    )
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=image)
    uv = np.column_stack([across, np.full(len(across), 0.5)])
    mesh.visual = trimesh.visual.TextureVisuals(uv=uv, material=material)
    # Habitat wants vertex colours too. These are black, so only the texture can give the ids.
    mesh.visual.vertex_attributes["color"] = np.zeros((len(across), 4), np.uint8)
    return trimesh.Scene(mesh).export(file_type="glb")


def hm3d(scenes, version):
    name = "hm3d" if version == 1 else "hm3d_v0.2"
    folder = shutil.copytree(FOLDER, scenes / name / "val" / FOLDER.name)
    if version == 2:
        write(folder / "flat.semantic.glb", _textured_annotations())
    stages = {
        "paths": {".glb": [f"val/{FOLDER.name}/*.basis.glb"]},
        "default_attributes": Z_UP
        | {
            "shader_type": "flat",
            "semantic_descriptor_filename": f"{OWN_NAME}.semantic.txt",
            "semantic_asset": f"{OWN_NAME}.semantic.glb",
            "has_semantic_textures": version == 2,
        },
    }
    config = f"{name}/hm3d_annotated_basis.scene_dataset_config.json"
    write(scenes / config, {"stages": stages})
    return episodes_in(f"{name}/val/{FOLDER.name}/flat.basis.glb", config)


def _piece(path, instance, scale=1):
    """One object about its own centre, which is returned."""
    own = FLAT.instances == instance
    centre = (FLAT.triangles[own].min((0, 1)) + FLAT.triangles[own].max((0, 1))) / 2
    write(path, y_up_glb((FLAT.triangles[own] - centre) / scale, FLAT.colours[own]))
    return centre.tolist()


def hssd(scenes, name="hssd-hab", motion_type="STATIC"):
    """Goals have the ids that habitat-sim 0.2.5 gave their objects: one less than today's."""
    folder, shell, placed = scenes / name, FLAT.instances < min(FURNITURE), []
    write(folder / "stages" / "1023.glb", y_up_glb(FLAT.triangles[shell], FLAT.colours[shell]))
    write(folder / "stages" / "1023.stage_config.json", {"render_asset": "1023.glb", **Y_UP})
    for instance, category in FURNITURE.items():
        model = folder / "objects" / category[0] / f"model{instance}.glb"
        category_id = 2 + sorted(set(FURNITURE.values())).index(category)
        config = {"render_asset": model.name, "semantic_id": category_id, **Y_UP}
        write(model.with_suffix(".object_config.json"), config)
        place = {"translation": _piece(model, instance), "motion_type": motion_type}
        placed.append({"template_name": model.stem, **place})
    instance = {"stage_instance": {"template_name": "stages/1023"}, "default_lighting": "no_lights"}
    write(folder / "scenes" / "1023.scene_instance.json", instance | {"object_instances": placed})
    write(folder / "scenes" / "1023-bare.scene_instance.json", instance)  # It sorts first.
    sections = {"stages": "stages", "objects": "objects/*", "scene_instances": "scenes"}
    sections["articulated_objects"] = "urdf"
    config = f"{name}/{name}.scene_dataset_config.json"
    write(scenes / config, {key: {"paths": {".json": [path]}} for key, path in sections.items()})

    def renumber(goal):
        number = int(goal["object_id"])
        goal.update(object_id=number - min(FURNITURE), object_name=f"model{number}_:0000")

    return episodes_in("1023", config, renumber)


def replicacad(scenes):
    """Its furniture is dynamic, and a cupboard with a door stands in the first episode's way."""
    content, folder = hssd(scenes, "replica_cad", "DYNAMIC"), scenes / "replica_cad"
    _piece(folder / "urdf" / "body.glb", 15, scale=2)
    shape = '<geometry><mesh filename="body.glb"/></geometry>'
    mass = '<mass value="1"/><inertia ixx="1" ixy="0" ixz="0" iyy="1" iyz="0" izz="1"/>'
    link = f"<inertial>{mass}</inertial><visual>{shape}</visual><collision>{shape}</collision>"
    hinge = '<parent link="body"/><child link="door"/><origin xyz="0 0.3 0"/><axis xyz="0 1 0"/>'
    urdf = (
        f'<robot name="cupboard"><link name="body">{link}</link><link name="door">{link}</link>'
        f'<joint name="hinge" type="continuous">{hinge}</joint></robot>'
    )
    write(folder / "urdf" / "cupboard.urdf", urdf.encode())
    write(folder / "urdf" / "cupboard.ao_config.json", {"urdf_filepath": "cupboard.urdf"})
    path = folder / "scenes" / "1023.scene_instance.json"
    x, _, z = DEMOS["episodes"][0]["reference_replay"][6]["agent_state"]["position"]
    cupboard = {"template_name": "cupboard", "translation": [x, 0.25, z], "fixed_base": True}
    write(path, json.loads(path.read_text()) | {"articulated_object_instances": [cupboard]})
    return content


def habitat_web(scenes, objects):
    """MP3D's demonstrations, and then two for a fruit that lies where the first one ends.

    In the last, a toy lies in the way.
    """
    content = mp3d(scenes)
    for name, instance in (("013_apple", 16), ("072-a_toy_airplane", 12)):
        _piece(objects / f"{name}.glb", instance, scale=8)
    write(objects / "013_apple.object_config.json", {"render_asset": "013_apple.glb"})
    content["category_to_task_category_id"] |= {"fruit": 23, "plaything": 24}
    del content["category_to_scene_annotation_category_id"]
    content["category_to_mp3d_category_id"] = {
        name: number + 22 for name, number in content["category_to_task_category_id"].items()
    }
    direct = content["episodes"][0]
    path = [step["agent_state"]["position"] for step in direct["reference_replay"]]

    def placed(number, name, category, step):
        return {
            "object_id": str(65536 + number),
            "semantic_category_id": content["category_to_mp3d_category_id"][category],
            "object_template": f"data/test_assets/objects/{name}",
            "scale": 5,
            "position": [path[step][0], 0.4, path[step][2]],
            "rotation": [0, 0.6, 0, 0.8],
        }

    apple = placed(0, "013_apple", "fruit", 14)
    toy = placed(1, "072-a_toy_airplane", "plaything", 7)
    goal = {"position": apple["position"], "object_id": "65536", "object_category": "fruit"}
    goal["view_points"] = [{"agent_state": {"position": path[12], "rotation": None}, "iou": 0}]
    replay = [*direct["reference_replay"][:13], direct["reference_replay"][12] | {"action": "STOP"}]
    for name, inserted in (("WEB:apple", [apple]), ("WEB:toy", [apple, toy])):
        content["episodes"].append(
            direct
            | {"episode_id": name, "object_category": "fruit", "goals": [goal], "is_thda": True}
            | {"scene_state": {"objects": inserted}, "reference_replay": replay}
        )
    return content


def write_all(root):
    """Scenes under data/scene_datasets, objects under data/objects, and NAME.json.gz for each."""
    scenes = root / "data" / "scene_datasets"
    splits = {
        "mp3d": mp3d(scenes),
        "hm3d-v0.1": hm3d(scenes, 1),
        "hm3d-v0.2": hm3d(scenes, 2),
        "hssd": hssd(scenes),
        "replicacad": replicacad(scenes),
        "habitat-web": habitat_web(scenes, root / "data" / "objects"),
    }
    for name, content in splits.items():
        write_gz(root / f"{name}.json.gz", content)
