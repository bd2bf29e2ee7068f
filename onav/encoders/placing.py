"""Building each stream's encoder for the frames that it will get, and refusing misplaced ones."""

from collections.abc import Mapping

import msgspec

from onav.encoders.encoder import Encoder, build_encoder
from onav.formats.codecs import FrameCodec
from onav.spec.protocol import Protocol
from onav.spec.streams import Stream
from onav.support.components import Component
from onav.support.errors import OnavError


def encoder_of_camera(
    name: str, options: Component, protocol: Protocol, codec: FrameCodec | None
) -> Encoder:
    """Build the encoder of a camera's frames, which have their stored size if there is a codec."""
    _, camera, modality = protocol.source_of(name)
    if codec:
        camera = msgspec.structs.replace(camera, width=codec.width, height=codec.height)
    encoder = build_encoder(options, modality, camera).eval()
    _require_fitting(name, encoder, is_text=False)
    return encoder


def encoder_of_reading(
    name: str, options: Component, protocol: Protocol, reading: Stream
) -> Encoder:
    """Build the encoder of a goal's image or text. It is told of the main camera."""
    _, camera, modality = protocol.source_of("rgb")
    if reading.goal == "image":
        height, width, _ = reading.shape
        camera = msgspec.structs.replace(camera, width=width, height=height)
    encoder = build_encoder(options, modality, camera).eval()
    _require_fitting(name, encoder, is_text=reading.goal == "text")
    return encoder


def _require_fitting(name: str, encoder: Encoder, is_text: bool) -> None:
    if encoder.only_encodes == "text" and not is_text:
        raise OnavError(
            f"encoders.{name}: a {type(encoder).__name__} encoder is for goal_text, or another "
            "goal that is text."
        )
    if encoder.only_encodes == "frames" and is_text:
        raise OnavError(f"encoders.{name} reads text. Use onav.encoders.Text.")


def depth_beside(colour: str, protocol: Protocol) -> str:
    """Return the name of the depth frames that show the same view as a camera's colour."""
    if colour == "rgb":
        return protocol.aligned_depth
    return colour.removesuffix("rgb") + "depth"


def depths_read_too(encoders: Mapping[str, Encoder], protocol: Protocol) -> dict[str, str]:
    """Return the depth that each encoder gets as a fourth channel, for those that want one."""
    depths = {}
    for name, encoder in encoders.items():
        if not encoder.reads_depth_too:
            continue
        depth = depth_beside(name, protocol)
        if depth not in encoders or _frame_size(encoders[depth]) != _frame_size(encoder):
            raise OnavError(
                f"encoders.{name} reads {depth} too, which needs an encoder, and frames of the "
                "same size."
            )
        depths[name] = depth
    return depths


def _frame_size(encoder: Encoder) -> tuple[int, int]:
    return encoder.camera.width, encoder.camera.height
