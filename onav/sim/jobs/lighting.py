"""Recording in a job's sources which of its scenes Habitat has to light."""

from collections.abc import Collection, Sequence
from pathlib import Path

from onav.formats.migrate import black_frames_refusal
from onav.jobs.outputs import JOB_FILE
from onav.sim.jobs.units import SimulatorJob, Unit, scene_label
from onav.sim.stage import has_objects, lacks_material, stage_of
from onav.support.json_files import read_json
from onav.tasks.recognition import task_name

_TASKS_WITH_IMAGES = ("imagenav", "instance-imagenav")


def lighting_sources(
    folder: Path, job: SimulatorJob, units: Sequence[Unit], unread: Collection[str]
) -> dict[str, str]:
    """Return a source for each scene whose colours need lighting for want of a material.

    A folder that has work in such a scene without that source is refused.
    """
    cameras = job.protocol.frame_sources
    has_colour = any(cameras[name].modality == "rgb" for name in job.sensors)
    if not (has_colour or task_name(job.protocol) in _TASKS_WITH_IMAGES):
        return {}
    job_file = folder / JOB_FILE
    stored = {}
    if job_file.exists():
        stored = read_json(job_file, dict).get("sources", {})
    sources = {}
    for scene, unit in {unit.scene: unit for unit in units}.items():
        if has_objects(scene):
            continue
        stage = stage_of(scene)
        if stage is None or stage.is_read_as_semantic or not lacks_material(stage.mesh):
            continue
        name = f"scenes: the lighting of {unit.scene_name}"
        label = scene_label(unit)
        if label in stored and label not in unread and name not in stored:
            raise black_frames_refusal(folder, stage.mesh)
        sources[name] = "habitat's"
    return sources
