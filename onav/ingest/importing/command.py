"""`onav import`: a dataset of frames from published data or a robot's logs, with no simulator."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from onav.ingest.account import ACCOUNT_FILE
from onav.ingest.importing.conversion import Conversion
from onav.ingest.importing.formats import FORMATS, Kind, kind_at, open_source
from onav.ingest.importing.job import ImportJob, pieces_of
from onav.ingest.importing.layout import layout_of
from onav.ingest.importing.preparation import Preparation
from onav.ingest.importing.source import Choices, Listed, Source
from onav.jobs.outputs import Output
from onav.sim.jobs.job import run_job
from onav.sim.jobs.runtime import Runtime
from onav.spec.protocol import load_protocol, protocol_file
from onav.spec.recipe import Recipe, read_recipe
from onav.spec.written import Written, is_within
from onav.support.errors import OnavError, did_you_mean
from onav.support.files import local_path
from onav.support.json_files import read_json
from onav.support.process_state import public_function
from onav.support.storage import Place, place_of


@public_function
def import_dataset(
    kind: Kind,
    source: str | Path,
    out: str | Path,
    *,
    protocol: str | Path | None = None,
    rgb: str | None = None,
    depth: str | None = None,
    cameras: Mapping[str, str] | None = None,
    pose: str | None = None,
    action: str | None = None,
    clock: Literal["stamps", "received"] | None = None,
    rate: float | None = None,
    distance: float | None = None,
    discrete_actions: bool = False,
    goal: str | None = None,
    split: str | Path | None = None,
    limit: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    runtime: Runtime = Runtime(),
) -> dict[str, Any] | None:
    """Write a dataset of frames from published data or a robot's logs, with no simulator.

    Returns the account of what was imported, or None while other parts are unfinished.

    Args:
        kind: The source's format.
        source: Its folder or file. A LeRobot dataset may be at a URL, as hf://datasets/OWNER/NAME.
        out: The folder to write. The same call continues in it.
        protocol: The protocol that it was recorded under. By default that is the format's own,
            or else an assumed one with the size of the frames.
        rgb: The colour camera: a bag's topic, LeRobot's feature, or InternData's view. A source
            that has only one needs none.
        depth: The same for depth.
        cameras: Further topics or features by the names of their streams, such as `back_rgb`.
        pose: A bag's topic, or two frames of its tf, as `odom:base_link`. For LeRobot it is a
            feature, with any of its values picked, as `observation.state:0,1,3`.
        action: A bag's topic of velocity commands, or LeRobot's feature of those or of discrete
            actions.
        clock: A bag's messages are matched by their senders' stamps, or by when they were received.
        rate: Keep so many frames a second. By default a bag gives 4, and LeRobot all.
        distance: Keep a frame for every so many metres instead, and for every 15 degrees.
        discrete_actions: Label the frames with the protocol's discrete actions, by following the
            poses.
        goal: Every recording demonstrates this category or instruction, and ends at its goal.
        split: Take only the trajectories in this traj_names.txt of GNM's.
        limit: Only so many episodes, from the first.
        overrides: How frames are stored, such as {"frames.rgb.width": 224}.
        runtime: The workers and the part. No simulator is started.
    """
    if kind not in FORMATS:
        raise OnavError(f"There is no format {kind}. {did_you_mean(kind, FORMATS)}")
    chosen = {"rgb": rgb, "depth": depth, "cameras": cameras, "pose": pose, "action": action}
    chosen |= {"clock": clock, "goal": goal}
    sampling = {"rate": rate, "distance": distance, "discrete_actions": discrete_actions or None}
    given = {name: value for name, value in (chosen | sampling).items() if value is not None}
    _check_options(kind, given | ({"split": split} if split else {}), limit)
    recipe, written = _read_frame_settings(overrides, given)
    asked = None if protocol is None else load_protocol(protocol)
    if asked:
        asked.require_discrete_actions()

    place = place_of(source)
    local = place if isinstance(place, Path) else None
    output = Output(out, "import", [local, split, protocol_file(protocol)])
    choices = Choices(
        **chosen,  # type: ignore[arg-type]
        split=local_path(split) if split else None,
        wants_depth=recipe.frames.get("depth") is not None,
    )
    with _hinting_at_format(kind, place):
        reader = open_source(kind, place, choices)
        episodes = reader.listing()[:limit]
    if not episodes:
        raise OnavError(f"{place} lists no episodes.")
    with closing(reader):
        if reader.has_discrete_actions(episodes):
            for name in sampling.keys() & given.keys():
                raise OnavError(f"--{name} does not apply, since {place} has discrete actions.")
        layout = layout_of(reader, episodes, asked, recipe, written)
        preparation = Preparation(
            protocol=layout.inputs.protocol,
            rate=rate or reader.usual_rate,
            distance=distance,
            discrete_actions=discrete_actions,
            needs_commands=action is not None,
        )
        conversion = Conversion(
            source=reader,
            preparation=preparation,
            stores=layout.stores,
            texts=layout.texts,
            goal=goal,
        )
        made_by = {"imported": {"format": kind, **given}}
        job = ImportJob(conversion, layout.inputs, made_by, output.folder)
        pieces = pieces_of(reader, episodes)
        settings = made_by | {"inputs": layout.inputs}
        sources = {"source: its list of episodes": _digest_of(reader, episodes)}
        check = partial(job.require_unchanged, output, pieces, runtime)
        if not run_job(output, job, pieces, runtime, settings, sources, job.complete, check):
            return None
    return read_json(output.folder / ACCOUNT_FILE, dict)


def _check_options(kind: str, given: Mapping[str, Any], limit: int | None) -> None:
    for name in given.keys() - set(FORMATS[kind].options):
        raise OnavError(f"--{name} does not apply to `onav import {kind}`.")
    for name, value in given.items():
        if name in ("rate", "distance") and not 0 < value < math.inf:
            raise OnavError(f"--{name} must be a positive number.")
        if isinstance(value, str) and not value.strip():
            raise OnavError(f"--{name} is empty.")
    rivals = [f"--{name}" for name in ("rate", "distance", "discrete_actions") if name in given]
    if len(rivals) > 1:
        raise OnavError(f"{rivals[0]} and {rivals[1]} each choose the frames. Give one of them.")
    if "discrete_actions" in given and "action" in given and kind == "rosbag":
        raise OnavError("--discrete_actions takes the place of the commands in --action. Drop one.")
    if limit is not None and limit < 1:
        raise OnavError("--limit must be at least 1.")
    for name, value in given.get("cameras", {}).items():
        is_stream = re.fullmatch(r"[a-z][a-z0-9_]*_(rgb|depth)", str(name))
        if not (is_stream and isinstance(value, str)):
            raise OnavError(f"--cameras: write it as '{{back_rgb: NAME}}', unlike {name}: {value}.")


def _read_frame_settings(
    overrides: Mapping[str, Any] | None, given: Mapping[str, Any]
) -> tuple[Recipe, Written]:
    recipe, written = read_recipe("frames", overrides)
    for option in written.options:
        if not is_within(option.setting, "frames") or option.setting == "frames":
            raise OnavError(
                f"{option} is not an option of `onav import`, which takes only settings under "
                "`frames`. Give it to `onav encode` or `onav train`."
            )
    for name in {"rgb", "depth"} & given.keys() | given.get("cameras", {}).keys():
        if recipe.frames.get(name, True) is None:
            raise OnavError(f"--frames.{name} null leaves out a camera that is named. Drop one.")
    return recipe, written


@contextmanager
def _hinting_at_format(kind: str, place: Place) -> Iterator[None]:
    """Add the right command to an error, if the source looks like another format's."""
    try:
        yield
    except OnavError as error:
        other = kind_at(place) if isinstance(place, Path) else None
        if other in (None, kind):
            raise
        raise OnavError(f"{error} It looks like what `onav import {other}` reads.") from None


def _digest_of(reader: Source, episodes: list[Listed]) -> str:
    digest = hashlib.sha256(msgspec.msgpack.encode(reader.shared_details()))
    for episode in episodes:
        digest.update(msgspec.msgpack.encode((episode.scene, episode.name, episode.details)))
    return digest.hexdigest()[:16]
