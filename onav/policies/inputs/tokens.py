"""From one step's inputs to one token: which module reads each stream, and joining their parts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from onav.data.batch import Steps
from onav.policies.inputs.backbones import Backbones
from onav.policies.inputs.frames import FrameEncoder
from onav.policies.inputs.goal_streams import module_for_goal
from onav.policies.inputs.goals import GoalInput
from onav.policies.inputs.module import InputModule, PolicySpec, Shared
from onav.policies.inputs.patches import PatchAttention
from onav.policies.inputs.standard import Category, Heading, TrailInput, Vector
from onav.spec.streams import goal_streams, is_frame_name
from onav.support.components import Component, option_names, resolve
from onav.support.errors import OnavError

Input = str | Component
"""A stream's name, or an input module's `class_path` with its options and any `name`."""
Join = Literal["concat", "project", "sum"]
StepEmbedding = Literal["sinusoidal", "learned", "none"]
USUAL_INPUTS: tuple[Input, ...] = ("depth", "rgb", "gps", "compass", "goal", "previous_action")


class _Chosen(NamedTuple):
    """An input module that is yet to be built."""

    cls: type[InputModule]
    options: dict[str, Any]


_OWN_MODULES = {
    "compass": _Chosen(Heading, {}),
    "goal": _Chosen(GoalInput, {}),
    "trail": _Chosen(TrailInput, {"relu": True, "width": 64}),
}
"""The kinds of these streams do not say enough."""
_FIRST_PARTS = ("frames", "depth", "rgb", "gps", "compass", "goal", "previous_action", "trail")
"""Parts are joined in this order and then by name, however `inputs` lists them."""


def streams_among(inputs: Sequence[Input]) -> set[str]:
    """Return the streams that inputs name, by themselves or as those of a module."""
    named = set()
    for each in inputs:
        if isinstance(each, str):
            named.add(each)
        else:
            named.update(each.get("streams", ()))
    return named


def sinusoids(index: Tensor, width: int) -> Tensor:
    """Embed step numbers [N] as [N, width], with sin and cos interleaved."""
    exponents = torch.arange(0, width, 2, device=index.device) * (-math.log(10_000) / width)
    angles = index[:, None] * exponents.exp()
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]


def _default_modules(
    spec: PolicySpec, names: Sequence[str], widths: Mapping[str, int], channels: Sequence[int]
) -> dict[str, _Chosen]:
    """Choose a module for each stream by its kind. The images of one camera share a CNN."""
    chosen: dict[str, _Chosen] = {}
    for name in sorted(set(names)):
        stream = spec.stream(name)
        camera, _, modality = name.rpartition("_")
        width = widths[modality if is_frame_name(name) else "depth"]
        if stream.is_image and not stream.goal:
            part = f"{camera}_frames".lstrip("_") if is_frame_name(name) else name
            blank = {"streams": (), "width": 0, "channels": channels}
            options = chosen.setdefault(part, _Chosen(FrameEncoder, blank)).options
            options["streams"] += (name,)
            options["width"] += width
        else:
            cls, options = _module_of_its_own(spec, name, width)
            chosen[name] = _Chosen(cls, {"streams": (name,), **options})

    if "frames" in chosen:  # With the goal's image among its channels, the CNN can compare them.
        options = chosen["frames"].options
        size = spec.stream(options["streams"][0]).shape[:2]
        for name in goal_streams(spec.streams, "image"):
            image = spec.stream(name)
            if name in names and image.is_image and image.shape[:2] == size:
                options["streams"] += (name,)
    return chosen


def _module_of_its_own(spec: PolicySpec, name: str, visual_width: int) -> _Chosen:
    """Choose the module of a stream that shares none with others."""
    stream = spec.stream(name)
    if stream.goal:
        cls, width = module_for_goal(spec, name)
        return _Chosen(cls, {"width": width})
    if stream.kind == "tokens":
        return _Chosen(PatchAttention, {"width": visual_width})
    if name in _OWN_MODULES:
        return _OWN_MODULES[name]
    if is_frame_name(name):
        return _Chosen(Vector, {"relu": True, "width": visual_width})
    if stream.kind == "category":
        return _Chosen(Category, {})
    return _Chosen(Vector, {})


def _add_named_module(chosen: dict[str, _Chosen], component: Component) -> None:
    """Add a module that `inputs` names by class path. By default its streams give it its name."""
    without_name = {key: value for key, value in component.items() if key != "name"}
    cls, options = resolve(without_name, InputModule)
    name = str(component.get("name") or "_".join(options.get("streams", ())))
    if name in chosen or not name.isidentifier():
        raise OnavError(f"Give {cls.__name__} in policy.inputs a `name` of its own.")
    chosen[name] = _Chosen(cls, options)


def _built(
    spec: PolicySpec, chosen: Mapping[str, _Chosen], imposed: Mapping[str, Any]
) -> nn.ModuleDict:
    """Build the modules in the order of their parts, with any `imposed` options that they have."""
    parts = nn.ModuleDict()
    first = [name for name in _FIRST_PARTS if name in chosen]
    for name in first + sorted(chosen.keys() - set(first)):
        if hasattr(parts, name):
            raise OnavError(f"torch keeps the name {name} for itself. Name the input otherwise.")
        cls, options = chosen[name]
        taken = {key: value for key, value in imposed.items() if key in option_names(cls)}
        parts[name] = cls(spec, **options | taken)
    return parts


class Tokens(nn.Module):
    """Makes one token of each step: it joins the parts of the input modules, and adds the step."""

    def __init__(
        self,
        spec: PolicySpec,
        width: int,
        inputs: Sequence[Input],
        join: Join,
        visual_widths: dict[str, int],
        frame_channels: Sequence[int],
        step_embedding: StepEmbedding,
        dropout: float,
    ) -> None:
        super().__init__()
        self._width = width
        self._join = join
        self._step_embedding = step_embedding

        names = [each for each in inputs if isinstance(each, str)]
        chosen = _default_modules(spec, names, visual_widths, frame_channels)
        for each in inputs:
            if not isinstance(each, str):
                _add_named_module(chosen, each)
        imposed = {"width": width, "norm": True, "goal_width": width} if join == "sum" else {}
        self.parts = _built(spec, chosen, imposed)
        read = [name for part in self.inputs.values() for name in part.streams]
        self.reads = tuple(dict.fromkeys(read))
        self.backbones: Backbones | None = None
        """The policy's card attaches them, since a policy is the same whenever they run."""

        sizes = {name: part.width for name, part in self.inputs.items()}
        total = sum(sizes.values())
        if not sizes or (join == "concat" and total != width):
            raise OnavError(
                f"The policy's inputs are {total} wide together {sizes}, but policy.width is "
                f"{width}. Make them equal, or set policy.join to project."
            )
        self.projection = nn.Linear(total, width) if join == "project" else nn.Identity()
        if step_embedding == "learned":
            self.step_table = nn.Embedding(spec.max_steps, width)
        if join == "sum":
            self.after_sum = nn.Sequential(nn.LayerNorm(width), nn.Dropout(dropout))

    @property
    def inputs(self) -> dict[str, InputModule]:
        return cast(dict[str, InputModule], dict(self.parts.items()))

    def forward(self, steps: Steps) -> tuple[Tensor, Shared]:
        """Return the tokens [N, D] of the real steps, and the parts with what modules offer."""
        index = steps.packed("index")
        inputs = self.inputs
        shared: Shared = {}
        for module in inputs.values():
            module.offer(steps, shared)
        for name, module in inputs.items():
            shared[name] = module.read(steps, shared)
            if shared[name].shape != (len(index), module.width):
                raise OnavError(
                    f"The input {name} must give [N, {module.width}] for N steps, since that is "
                    f"its width. It gave {list(shared[name].shape)} for {len(index)}."
                )

        parts = [shared[name] for name in inputs]
        if self._join == "sum":
            tokens = self._with_step(torch.stack(parts).sum(0), index)
            return self.after_sum(tokens), shared
        return self._with_step(self.projection(torch.cat(parts, dim=-1)), index), shared

    def _with_step(self, tokens: Tensor, index: Tensor) -> Tensor:
        """Add the embedding of each step's number."""
        if self._step_embedding == "learned":
            last = self.step_table.num_embeddings - 1
            return tokens + self.step_table(index.clamp(max=last))
        if self._step_embedding == "sinusoidal":
            return tokens + sinusoids(index, self._width)
        return tokens
