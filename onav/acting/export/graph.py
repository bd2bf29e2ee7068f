"""One acting step, from a camera's frames to logits, as one module and as an ONNX graph."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onav.acting.known_goals import KnownGoals, with_rows
from onav.acting.proposals import first_proposal, propose, proposed
from onav.data.batch import STEP_FIELDS, Steps
from onav.encoders.encoder import Encoder
from onav.encoders.perception import Perception
from onav.policies.kernels.switch import plain_kernels
from onav.policies.saved import SavedPolicy
from onav.spec.acting_options import ActingOptions
from onav.spec.streams import HEIGHT
from onav.support.errors import OnavError, reason_of

_OPSET = 18


def _require_traceable(name: str, encoder: Encoder) -> None:
    """A subclass that changes a NumPy method must not inherit its parent's traced one."""
    for method in ("preprocess", "encode"):
        owner = next(cls for cls in type(encoder).__mro__ if method in vars(cls))
        if f"_traced_{method}" not in vars(owner):
            raise OnavError(f"{owner.__name__}, its encoder of {name}, has a `{method}` in NumPy")


class ActingStep(nn.Module):
    """Refuses what cannot be traced, with a reason that goes into a sentence."""

    def __init__(self, saved: SavedPolicy, acting: ActingOptions, insist: bool = False) -> None:
        super().__init__()
        inputs = saved.card.inputs
        self.known = KnownGoals(saved.card, saved.new_vectors())
        self.policy, pipeline = with_rows(
            saved, self.known.further_rows(insist), self.known.vectors
        )
        self._acting = acting
        self.first_proposal = first_proposal(self.policy, pipeline, acting.agent_options)
        if texts := [name for name in pipeline.needs if inputs.streams[name].goal == "text"]:
            raise OnavError(f"it reads {texts[0]}, which needs a tokenizer")
        if inputs.further_protocols:
            raise OnavError("it was trained on several tasks")
        self._transforms, self._reads = pipeline.traced(), pipeline.inputs
        self._perception = Perception.stored(inputs, saved.folder, only=pipeline.needs)
        self.encoders = nn.ModuleList(self._perception.encoders.values())
        inside = self.policy.backbones
        for pair in (self._perception.encoders | (inside.encoder_of if inside else {})).items():
            _require_traceable(*pair)
        self.reads_pose = self.policy.reads_pose or pipeline.reads_pose
        self.reads_height = pipeline.reads_height
        self.is_height_optional = saved.card.height == "optional"
        self.observed = {
            name: blank[..., None] if blank.ndim == 2 and name in self._frames else blank
            for name, blank in sorted(self._perception.blank_frames().items())
        }
        """A blank of each frame and reading, shaped as habitat-lab gives it."""
        with torch.no_grad():
            own = tuple(part.clone() for part in self.policy.initial_memory(1))
        self._fresh = [own, *(each.memory for each in self._transforms)]
        self._is_zero = [[not part.any() for part in parts] for parts in self._fresh]

    @property
    def _frames(self) -> frozenset[str]:
        return self._perception.frame_names

    def blank_inputs(self) -> dict[str, Tensor]:
        memory = (part for parts in self._fresh for part in parts)
        inputs = {
            **{name: torch.from_numpy(np.array(blank)) for name, blank in self.observed.items()},
            "gps": torch.zeros(2),
            "compass": torch.zeros(1),
            **{name: torch.zeros(1, dtype=torch.int64) for name in ("goal", "last_action", "step")},
            **{f"memory_{n}": torch.zeros_like(part) for n, part in enumerate(memory)},
        }
        if self.reads_height:
            inputs[HEIGHT] = torch.zeros(1)
        return inputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Take `blank_inputs` in their order, and return the proposal and the next memory.

        The proposal is logits [6] for one step, logits [K, 6] for several, or actions [K].
        """
        given = iter(inputs)
        frames = {name: next(given) for name in self.observed}
        frames |= {n: frames[n][..., 0] for n in self._frames if frames[n].shape[2] == 1}
        gps, compass, goal, last_action, step = (next(given) for _ in range(5))
        streams = self._perception.traced(frames, self._acting.compress_frames)
        streams |= {"gps": gps, "compass": compass[0], "goal": goal[0], "index": step[0]}
        streams["previous_action"] = last_action[0] + 1
        if self.reads_height:
            streams[HEIGHT] = inputs[-1][0]

        def remembered(fresh: Tensor, is_zero: bool) -> Tensor:
            """Callers begin with zeros. It is a copy, since a cache is written in place."""
            return next(given).clone() if is_zero else torch.where(step == 0, fresh, next(given))

        memory, *others = (
            tuple(map(remembered, *pair)) for pair in zip(self._fresh, self._is_zero, strict=True)
        )
        kept: list[Tensor] = []
        for transform, own in zip(self._transforms, others, strict=True):
            written, own = transform.step(streams, *own)
            streams |= written
            kept += own
        batch = {name: streams[name][None, None] for name in (*self._reads, "index")}
        fields: dict[str, Any] = {name: batch.pop(name) for name in STEP_FIELDS if name in batch}
        steps = Steps(batch, lengths=(1,), **fields)
        proposal = propose(self.policy, steps, memory, self._acting.agent_options)
        chosen = proposed(proposal)[0]
        if proposal.logits is not None and len(chosen) == 1:
            chosen = chosen[0]
        return chosen, *proposal.memory, *kept

    @property
    def output_name(self) -> str:
        return "actions" if self.first_proposal.logits is None else "logits"


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about its own internals. The graph is checked afterwards."""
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
    outputs = [step.output_name, *(f"next_{name}" for name in inputs if name.startswith("memory_"))]
    with torch.no_grad(), plain_kernels(), _quietly():
        step(*inputs.values())  # So that onav's own refusals are not wrapped in the exporter's.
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
            raise OnavError(f"torch cannot trace {type(step.policy).__name__} ({cause})") from None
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
            for part in value if isinstance(value, Sequence) else [value]:
                _drop_annotations(part)
