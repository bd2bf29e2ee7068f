"""What an imported dataset stores, as its first readable episode and the options decide."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from onav.formats.codecs import FrameCodec
from onav.formats.inputs import Inputs
from onav.ingest.assumed_protocol import Size, has_proportions, with_sizes
from onav.ingest.importing.account import Outcome, examples_of
from onav.ingest.importing.faults import unusable_if_failing
from onav.ingest.importing.pictures import FrameStore, jpeg_quality, size_of
from onav.ingest.importing.source import Listed, Picture, Source, Unusable
from onav.spec.protocol import Protocol
from onav.spec.recipe import FrameFormat, Recipe
from onav.spec.streams import Stream, goal_streams, with_kinds
from onav.spec.written import Written
from onav.support.errors import OnavError, log
from onav.support.progress import waiting_for
from onav.tasks.task import sensors_of, task_of


class Layout(NamedTuple):
    inputs: Inputs
    stores: dict[str, FrameStore]
    texts: dict[str, Stream]
    """These streams hold the goal as text."""


def layout_of(
    source: Source,
    episodes: list[Listed],
    asked: Protocol | None,
    recipe: Recipe,
    written: Written,
) -> Layout:
    """Work the layout out. `asked` is the user's protocol, and `recipe` has any `frames`."""
    pictures, own, is_assumed = _first_readable(source, episodes)
    pictures = {n: each for n, each in pictures.items() if recipe.frames.get(n, True) is not None}
    for origin in written.options:
        name = origin.setting.split(".")[1]
        if name not in pictures and recipe.frames.get(name) is not None:
            raise OnavError(f"{origin} has no effect, since {source.place} gives no {name}.")
    if not pictures:
        raise OnavError("No frames would be stored. Leave one camera's in `frames`.")
    sizes = {name: size_of(picture) for name, picture in pictures.items()}
    if asked:
        protocol = _require_fitting(asked, sizes, source)
        is_assumed = False
    else:
        protocol = _fitted(own, sizes, is_assumed)
        is_assumed |= protocol != own

    stores: dict[str, FrameStore] = {}
    for name in sorted(pictures, reverse=True):  # A camera's colour comes before its depth.
        settings = recipe.frames.get(name) or FrameFormat()
        colour = stores.get(name.removesuffix("depth") + "rgb")
        follows_colour = is_assumed or written.is_own("frames.rgb")
        if colour and follows_colour and not (settings.width or settings.height):
            settings = replace(settings, width=colour.codec.width, height=colour.codec.height)
        stores[name] = _store(name, pictures[name], protocol, settings, written, source)
    stores = dict(sorted(stores.items()))
    texts = _texts_of(protocol)
    inputs = Inputs(
        protocol,
        with_kinds({name: store.codec.stream for name, store in stores.items()}) | texts,
        encoders={},
        blocked_steps_removed=False,
        assumed=is_assumed,
        frames={name: store.codec.settings for name, store in stores.items()},
    )
    return Layout(inputs, stores, texts)


def _first_readable(
    source: Source, episodes: list[Listed]
) -> tuple[dict[str, Picture], Protocol, bool]:
    failures = []
    with waiting_for(f"a readable episode in {source.place}"):
        for episode in episodes:
            try:
                episode.require_usable()
                with unusable_if_failing():
                    pictures = source.first_pictures(episode)
                    for picture in pictures.values():
                        size_of(picture)
                    return pictures, *source.protocol(episode)
            except Unusable as fault:
                failure = Outcome(episode.scene, episode.name, left_out=fault.reason)
                failure.problem = str(fault)
                failures.append(failure)
    raise nothing_to_import(source, failures)


def nothing_to_import(source: Source, outcomes: list[Outcome]) -> OnavError:
    return OnavError(f"No episode of {source.place} can be imported.{examples_of(outcomes)}")


def _misfits(protocol: Protocol, sizes: Mapping[str, Size]) -> list[str]:
    return [
        n for n, size in sizes.items() if not has_proportions(size, protocol.source_of(n).camera)
    ]


def _require_fitting(protocol: Protocol, sizes: Mapping[str, Size], source: Source) -> Protocol:
    for name in _misfits(protocol, sizes):
        if not source.crops_frames:
            raise OnavError(
                f"The {name} frames of {source.place} are {sizes[name]}, and the camera of "
                f"--protocol has other proportions: {Size.of(protocol.source_of(name).camera)}."
            )
    return protocol


def _fitted(protocol: Protocol, sizes: Mapping[str, Size], is_assumed: bool) -> Protocol:
    """Return a format's own protocol. A known one stays if the frames were only made smaller."""
    if is_assumed:
        return with_sizes(protocol, sizes)
    for name in _misfits(protocol, sizes):
        log.warning(
            f"The {name} frames are {sizes[name]}, unlike those of this format's usual camera. "
            "The dataset marks its protocol as assumed. Name the true one in --protocol."
        )
        return with_sizes(protocol, sizes)
    return protocol


def _store(
    name: str,
    first: Picture,
    protocol: Protocol,
    settings: FrameFormat,
    written: Written,
    source: Source,
) -> FrameStore:
    """Frames keep their size unless the camera's is smaller, and JPEGs keep their quality."""
    _, camera, modality = protocol.source_of(name)
    size = size_of(first)
    is_smaller = size.width < camera.width and has_proportions(size, camera)
    if is_smaller and not (settings.width or settings.height):
        settings = replace(settings, width=size.width, height=size.height)
    settings = settings.for_camera(camera)

    # Acting compresses a frame as the dataset says, so that must be the quality of the copies.
    quality = jpeg_quality(first)
    fits = size == (settings.width, settings.height) and not settings.lossless
    has_own_quality = written.is_own(f"frames.{name}.quality")
    if quality and fits and not has_own_quality:
        settings = replace(settings, quality=quality)
    copies = not settings.lossless and (quality == settings.quality or not has_own_quality)
    codec = FrameCodec(modality, settings)
    return FrameStore(codec, camera, copies and modality == "rgb", source.crops_frames)


def _texts_of(protocol: Protocol) -> dict[str, Stream]:
    streams = sensors_of(protocol, {}).streams
    others = streams.keys() - set(goal_streams(streams, "text"))
    if others:
        raise OnavError(
            f"{type(task_of(protocol)).__name__} needs {min(others)}, which a recording lacks. "
            "Import under a protocol of ObjectNav or VLN, and train with `hindsight`."
        )
    return streams
