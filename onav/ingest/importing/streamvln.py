"""StreamVLN's trajectories: annotations.json, and a folder of frames for each path."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import numpy as np

from onav.ingest.importing.image_files import colour_files, frames_in_a_row, numbered_images
from onav.ingest.importing.source import Listed, Recording, Source, labels_of_shifted
from onav.ingest.importing.walking import ANNOTATIONS, annotation_files
from onav.spec.protocol import Protocol, load_protocol
from onav.support.errors import OnavError
from onav.support.files import inside
from onav.support.json_files import explain, read_json


class _Annotation(msgspec.Struct):
    id: int | str
    video: str
    instructions: list[str] | str
    actions: list[int]


class _Path(msgspec.Struct, frozen=True, gc=False):
    video: str
    instructions: tuple[str, ...]
    actions: bytes
    """These are int8, since a long list of them all must stay small."""


def scene_of_folder(name: str) -> str:
    """Return a scene's name as its mesh has it. HM3D's folders put a number before that."""
    return re.sub(r"^[0-9]{5}-(?=\w{11}$)", "", name)


class StreamVLN(Source):
    """Its place is the folder of the annotations, or one such file."""

    @property
    def folder(self) -> Path:
        place = Path(self.place)
        return place.parent if place.is_file() else place

    def listing(self) -> list[Listed]:
        files = annotation_files(Path(self.place))
        if not files:
            raise OnavError(
                f"{self.place} has no {ANNOTATIONS}. Name the folder of one dataset, such as R2R."
            )
        by_path: dict[object, Listed] = {}
        for file in files:
            for number, written in enumerate(read_json(file, list[msgspec.Raw])):
                episode = _listed(written, f"entry {number} of {file.name}")
                key: object = episode.name
                if episode.details:
                    key = (episode.details.video, episode.details.actions)
                by_path[key] = _joined(by_path[key], episode) if key in by_path else episode
        return list(by_path.values())

    def _frames_folder(self, episode: Listed) -> Path:
        return inside(self.folder, episode.details.video, ANNOTATIONS) / "rgb"

    def read(self, episode: Listed) -> Iterator[Recording]:
        labels = labels_of_shifted(np.frombuffer(episode.details.actions, np.int8))
        folder = self._frames_folder(episode)
        frames = frames_in_a_row(numbered_images(folder), len(labels), folder)
        yield Recording(
            frame_numbers=np.arange(len(labels)),
            cameras={"rgb": colour_files(frames)},
            goals=episode.details.instructions,
            actions=labels,
        )

    def files(self, episode: Listed) -> list[str | Path]:
        return list(numbered_images(self._frames_folder(episode)).values())

    def protocol(self, episode: Listed) -> tuple[Protocol, bool]:
        return load_protocol("r2r-streamvln"), False

    def overview(self) -> dict[str, Any]:
        paths = [episode for episode in self.listing() if episode.details]
        return super().overview() | {
            "instructions": sum(len(episode.details.instructions) for episode in paths),
            "steps": sum(episode.cost for episode in paths),
        }


def _listed(written: msgspec.Raw, place: str) -> Listed:
    try:
        annotation = msgspec.json.decode(written, type=_Annotation, strict=False)
        actions = np.array(annotation.actions, np.int8).tobytes()
    except msgspec.ValidationError as error:
        return Listed("", place, 1, problem=explain(error))
    except OverflowError:
        return Listed("", place, 1, problem="one of its actions is far out of range")
    texts = annotation.instructions
    if isinstance(texts, str):
        texts = [texts]
    video = annotation.video.replace("\\", "/")
    scene = scene_of_folder(PurePosixPath(video).name.rsplit("_", 2)[0])
    path = _Path(video, tuple(text.strip() for text in texts if text.strip()), actions)
    return Listed(scene, str(annotation.id), len(actions), path)


def _joined(first: Listed, later: Listed) -> Listed:
    """Return one episode for two annotations of the same frames and actions."""
    instructions = dict.fromkeys(first.details.instructions + later.details.instructions)
    path = msgspec.structs.replace(first.details, instructions=tuple(instructions))
    return msgspec.structs.replace(first, details=path)
