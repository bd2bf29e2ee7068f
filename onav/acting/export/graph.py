"""One acting step, from prepared frames to a proposal, as one module and as an ONNX graph."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from onav.acting.export.graph_inputs import depth_for, graph_inputs, with_channel
from onav.acting.known_goals import KnownGoals, with_rows
from onav.acting.proposals import first_proposal, kind_of, propose, proposed
from onav.data.batch import STEP_FIELDS, Steps
from onav.data.torch_transform import Memory, Tensors, TorchTransform, advance
from onav.encoders.encoder import stored_output
from onav.encoders.perception import Perception
from onav.policies.kernels.switch import plain_kernels
from onav.policies.saved import SavedPolicy
from onav.spec.acting_options import ActingOptions
from onav.spec.streams import HEIGHT, NOISE, goal_streams
from onav.support.errors import OnavError, reason_of

_OPSET = 18
_COUNTS = ("goal", "last_action", "step")


class ActingStep(nn.Module):
    """The encoders, the transforms and the policy for one step of one episode.

    It refuses what cannot be traced, with a reason that goes into a sentence.
    """

    def __init__(self, saved: SavedPolicy, acting: ActingOptions, insist: bool = False) -> None:
        super().__init__()
        self.known = KnownGoals(saved.card, saved.new_vectors())
        self.policy, pipeline = with_rows(
            saved, self.known.further_rows(insist), self.known.vectors
        )
        self._options = acting.agent_options
        self._reads = pipeline.inputs
        self.reads_pose = self.policy.reads_pose or pipeline.reads_pose
        self.reads_height = pipeline.reads_height
        self.is_height_optional = saved.card.height == "optional"

        inputs = saved.card.inputs
        texts = goal_streams(inputs.only(pipeline.needs).streams, "text")
        if texts:
            raise OnavError(f"it reads {texts[0]}, which needs a tokenizer")
        if inputs.further_protocols:
            raise OnavError("it was trained on several tasks")

        proposal = first_proposal(self.policy, pipeline, self._options)
        self.output_name = kind_of(proposal)
        self.steps_proposed = proposed(proposal).shape[1]

        perception = Perception.stored(inputs, saved.folder, only=pipeline.needs)
        self.prepared = graph_inputs(perception, pipeline, acting.compress_frames)
        self._shapes = {name: each.prepared.shape for name, each in self.prepared.items()}
        self._encoder_of = perception.encoders
        self.encoders = nn.ModuleList(perception.encoders.values())
        self.observed = dict(sorted(perception.blank_frames().items()))
        """This has a blank of each frame and reading, shaped as habitat-lab gives it."""
        for name in perception.frame_names:
            self.observed[name] = with_channel(self.observed[name])

        self._transforms = [t for t in pipeline.transforms if isinstance(t, TorchTransform)]
        with torch.no_grad():
            own = tuple(part.clone() for part in self.policy.initial_memory(1))
        self._fresh = [own, *(transform.initial_memory() for transform in self._transforms)]
        self._fresh_parts = [part for memory in self._fresh for part in memory]
        self._starts_at_zero = [not part.any() for part in self._fresh_parts]
        self._input_names = list(self.blank_inputs())

    def traced_classes(self) -> str:
        """Return the names of the policy and of its transforms, for a message."""
        return " with ".join(type(each).__name__ for each in (self.policy, *self._transforms))

    def blank_memory(self) -> Tensors:
        return {f"memory_{n}": torch.zeros_like(part) for n, part in enumerate(self._fresh_parts)}

    def blank_inputs(self) -> Tensors:
        inputs = {name: torch.tensor(each.blank) for name, each in self.prepared.items()}
        inputs["gps"] = torch.zeros(2)
        inputs["compass"] = torch.zeros(1)
        for name in _COUNTS:
            inputs[name] = torch.zeros(1, dtype=torch.int64)
        inputs |= self.blank_memory()
        if self.reads_height:
            inputs[HEIGHT] = torch.zeros(1)
        if self.policy.noise_shape:
            inputs[NOISE] = torch.zeros(self.policy.noise_shape)
        return inputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Take `blank_inputs` in their order, and return the proposal and the next memory.

        The proposal is logits [6] for one step, logits [K, 6] for several, actions [K], or
        waypoints or velocities [K, 4].
        """
        given = dict(zip(self._input_names, inputs, strict=True))
        streams = self._streams(given)
        own_memory, *memories = self._memories(given)
        kept: list[Tensor] = []
        for transform, memory in zip(self._transforms, memories, strict=True):
            written, memory = _transformed(transform, streams, memory)
            streams |= written
            kept += memory

        batch = {name: streams[name][None] for name in (*self._reads, "index")}
        if NOISE in given:
            batch[NOISE] = given[NOISE][None, None]
        fields: dict[str, Any] = {name: batch.pop(name) for name in STEP_FIELDS if name in batch}
        steps = Steps(batch, lengths=(1,), **fields)
        proposal = propose(self.policy, steps, own_memory, self._options)
        chosen = proposed(proposal)[0]
        if self.output_name == "logits" and self.steps_proposed == 1:
            chosen = chosen[0]
        return chosen, *proposal.memory, *kept

    def _streams(self, given: Tensors) -> Tensors:
        """Return the step's streams before any transform, [1, ...] each."""
        streams = {
            "gps": given["gps"][None],
            "compass": given["compass"],
            "goal": given["goal"],
            "previous_action": given["last_action"] + 1,
            "index": given["step"],
        }
        if self.reads_height:
            streams[HEIGHT] = given[HEIGHT]
        streams |= {name: given[name].reshape(1, *shape) for name, shape in self._shapes.items()}
        for name, encoder in self._encoder_of.items():
            if name not in self._shapes:
                continue
            frames = streams[name]
            if encoder.reads_depth_too:
                depth = streams.pop(depth_for(name))
                frames = torch.cat([frames.float(), depth[..., None]], dim=-1)
            streams[name] = stored_output(encoder, frames)
        return streams

    def _memories(self, given: Tensors) -> list[Memory]:
        """Return the policy's memory, and then each transform's. Callers begin with zeros."""
        parts = []
        for number, fresh in enumerate(self._fresh_parts):
            part = given[f"memory_{number}"]
            if self._starts_at_zero[number]:
                parts.append(part.clone())  # A cache is written in place.
            else:
                parts.append(torch.where(given["step"][0] == 0, fresh, part))
        remaining = iter(parts)
        return [tuple(islice(remaining, len(memory))) for memory in self._fresh]


def _transformed(
    transform: TorchTransform, streams: Tensors, memory: Memory
) -> tuple[Tensors, Memory]:
    """Return what a transform writes, in the types of its streams, and its next memory."""
    given = {name: streams[name].clone() for name in transform.reads}
    results, memory = advance(transform, given, memory)
    written = {}
    for name, values in results.items():
        if name in transform.writes:
            stream = transform.writes[name]
            written[name] = values.to(getattr(torch, stream.dtype)).reshape(1, *stream.shape)
        else:
            written[name] = values.to(streams[name].dtype).reshape(streams[name].shape)
    return written, memory


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, which warns about its own internals. The graph is checked later."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def as_onnx(step: ActingStep) -> bytes:
    import onnx  # It is an extra, which `export` has asked for by now.

    inputs = step.blank_inputs()
    outputs = [step.output_name, *(f"next_{name}" for name in step.blank_memory())]
    with torch.no_grad(), plain_kernels(), _quietly():
        step(*inputs.values())  # The exporter would wrap onav's own refusals in its errors.
        try:
            program = torch.onnx.export(
                step.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = reason_of(error.__cause__ or error)
            raise OnavError(f"torch cannot trace {step.traced_classes()} ({cause})") from None
    assert program is not None
    model = program.model_proto
    if step.is_height_optional:  # An input with an initializer of its name may be left out.
        default = model.graph.initializer.add(name=HEIGHT, dims=[1], float_data=[0.0])
        default.data_type = default.FLOAT
    _drop_annotations(model)
    # Runtimes refuse an IR version that is newer than they are, and torch stamps its newest.
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    return bytes(model.SerializeToString())


def _drop_annotations(message: Any) -> None:
    """Clear the exporter's notes at every depth. They name the user's folders, and need IR 10."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            parts = value if isinstance(value, Sequence) else [value]
            for part in parts:
                _drop_annotations(part)
