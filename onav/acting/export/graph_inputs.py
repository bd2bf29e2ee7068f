"""Where an export is cut: what the agent prepares from observations, and hands to the graph."""

from typing import Any, NamedTuple

import numpy as np

from onav.data.pipeline import Pipeline
from onav.data.torch_transform import TorchTransform
from onav.data.transform_calls import changed_by
from onav.encoders.encoder import Encoder, overrides
from onav.encoders.perception import Perception
from onav.policies.inputs.backbones import Preprocess
from onav.support.errors import OnavError
from onav.support.frame_operations import Operation, digest_of_pixels, prepare

_PIXEL_BY_PIXEL = ("sample", "crop")
"""These do the same to colour and to depth apart as to both in one array."""


def depth_for(colour: str) -> str:
    """Return the name of the input with the depth that the encoder of `colour` reads too."""
    return f"depth_for_{colour}"


def layout_of(array: np.ndarray) -> dict[str, Any]:
    return {"shape": array.shape, "dtype": array.dtype.name}


def with_channel(array: np.ndarray) -> np.ndarray:
    """Return a frame [H, W] as [H, W, 1], as habitat-lab has it, and any other frame as it is."""
    if array.ndim == 2:
        return array[..., None]
    return array


class GraphInput(NamedTuple):
    """One input of the graph, which is an observation after some operations."""

    observation: str
    blank_observation: np.ndarray
    operations: list[Operation]
    is_frame: bool

    @property
    def prepared(self) -> np.ndarray:
        """Return a blank of the input, as onav's own encoders and transforms take it."""
        return prepare(self.blank_observation[None], self.operations)[0]

    @property
    def blank(self) -> np.ndarray:
        """Return a blank of the input, as the graph takes it."""
        if self.is_frame:
            return with_channel(self.prepared)
        return self.prepared

    def description(self) -> dict[str, Any]:
        """Return its entry in agent.json."""
        return layout_of(self.blank) | {
            "observation": self.observation,
            "operations": self.operations,
            "digest": digest_of_pixels(self.blank_observation, self.operations),
        }


def graph_inputs(
    perception: Perception, pipeline: Pipeline, compress: bool
) -> dict[str, GraphInput]:
    """Return the graph's inputs by stream. Refuse what is neither an operation nor torch."""
    for name, encoder in perception.encoders.items():
        _require_exportable(name, encoder)
    inputs = {}
    for name, blank in perception.blank_frames().items():
        operations = perception.operations_before_torch(name, compress)
        inputs[name] = GraphInput(name, blank, operations, name in perception.frame_names)

    read = set(pipeline.inputs)
    made_in_torch = {
        n for n, encoder in perception.encoders.items() if overrides(encoder, "forward")
    }
    for transform in pipeline.transforms:
        if isinstance(transform, TorchTransform):
            read.update(transform.reads)
            made_in_torch |= changed_by(transform)
        elif isinstance(transform, Preprocess):
            inputs |= _input_of_backbone(transform, inputs, made_in_torch)
        else:
            raise OnavError(
                f"its transform {type(transform).__name__} works in NumPy, and a graph holds only "
                "those that are written as an onav.TorchTransform"
            )
    for colour, depth in perception.depths_read_too.items():
        operations = perception.operations_on_depth_for(colour, compress)
        inputs[depth_for(colour)] = inputs[depth]._replace(operations=operations)
        if colour in read:
            read.add(depth_for(colour))
    return {name: inputs[name] for name in sorted(inputs) if name in read}


def _input_of_backbone(
    preprocess: Preprocess, inputs: dict[str, GraphInput], made_in_torch: set[str]
) -> dict[str, GraphInput]:
    (frames,) = preprocess.reads
    (pixels,) = preprocess.writes
    _require_exportable(frames, preprocess.encoder)
    if frames in made_in_torch:
        raise OnavError(
            f"torch changes {frames} before its backbone resizes it, and an exported agent "
            "resizes before the graph"
        )
    stored = inputs[frames]
    operations = [*stored.operations, *preprocess.unpacking, *preprocess.encoder.frame_operations()]
    return {pixels: stored._replace(operations=operations)}


def _require_exportable(name: str, encoder: Encoder) -> None:
    owner = f"{type(encoder).__name__}, its encoder of {name},"
    for method in ("preprocess", "encode"):
        if overrides(encoder, method):
            raise OnavError(
                f"{owner} has a `{method}` in NumPy, and only `frame_operations` and `forward` "
                "are exported"
            )
    operations = {each["do"] for each in encoder.frame_operations()}
    if encoder.reads_depth_too and not operations.issubset(_PIXEL_BY_PIXEL):
        raise OnavError(f"{owner} reads depth too, so it may only sample and crop its frames")
