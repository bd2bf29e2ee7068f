"""From one step's inputs to one token: which module reads each stream, and joining their parts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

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

_Choice = tuple[type[InputModule], dict[str, Any]]
_OWN_MODULES: dict[str, _Choice] = {
    "compass": (Heading, {}),
    "goal": (GoalInput, {}),
    "trail": (TrailInput, {"relu": True, "width": 64}),
}
"""For the streams whose kind does not say enough."""
_FIRST_PARTS = ("frames", "depth", "rgb", "gps", "compass", "goal", "previous_action", "trail")
"""Parts are joined in this order and then by name, however `inputs` lists them."""


def sinusoids(index: Tensor, width: int) -> Tensor:
    """[N] to [N, width], with sin and cos interleaved."""
    exponents = torch.arange(0, width, 2, device=index.device) * (-math.log(10_000) / width)
    angles = index[:, None] * exponents.exp()
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]


def _default_modules(
    spec: PolicySpec, names: Sequence[str], widths: Mapping[str, int], channels: Sequence[int]
) -> dict[str, _Choice]:
    """By each stream's kind. The images of one camera share a CNN."""
    chosen: dict[str, _Choice] = {}
    for name in sorted(set(names)):
        stream, (camera, _, modality) = spec.stream(name), name.rpartition("_")
        width = widths[modality] if is_frame_name(name) else None
        if stream.goal:
            module, own_width = module_for_goal(spec, name)
            chosen[name] = (module, {"streams": (name,), "width": own_width})
        elif stream.is_image:
            part = f"{camera}_frames".lstrip("_") if width else name
            blank = {"streams": (), "width": 0, "channels": channels}
            _, options = chosen.setdefault(part, (FrameEncoder, blank))
            options["streams"] += (name,)
            options["width"] += width or widths["depth"]
        elif stream.kind == "tokens":
            chosen[name] = (PatchAttention, {"streams": (name,), "width": width or widths["depth"]})
        else:
            usual: _Choice = (Category if stream.kind == "category" else Vector, {})
            cls, own = (Vector, {"relu": True, "width": width}) if width else usual
            cls, own = _OWN_MODULES.get(name, (cls, own))
            chosen[name] = (cls, {"streams": (name,), **own})
    if "frames" in chosen:  # With the goal's image among its channels, the CNN can compare them.
        options = chosen["frames"][1]
        size = spec.stream(options["streams"][0]).shape[:2]
        shown = [name for name in goal_streams(spec.streams, "image") if name in names]
        images = ((name, spec.stream(name)) for name in shown)
        options["streams"] += tuple(n for n, s in images if s.is_image and s.shape[:2] == size)
    return chosen


def named_module(component: Component) -> tuple[str, _Choice]:
    cls, options = resolve({k: v for k, v in component.items() if k != "name"}, InputModule)
    return str(component.get("name") or "_".join(options.get("streams", ()))), (cls, options)


class Tokens(nn.Module):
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
        self._width, self._join, self._step_embedding = width, join, step_embedding
        names = [each for each in inputs if isinstance(each, str)]
        chosen = _default_modules(spec, names, visual_widths, frame_channels)
        self.parts = nn.ModuleDict()
        for name, choice in (named_module(each) for each in inputs if not isinstance(each, str)):
            if name in chosen or not name.isidentifier():
                raise OnavError(f"Give {choice[0].__name__} in policy.inputs a `name` of its own.")
            chosen[name] = choice
        summed: dict[str, Any] = {"width": width, "norm": True, "goal_width": width}
        imposed = summed if join == "sum" else {}
        order = [name for name in _FIRST_PARTS if name in chosen]
        for name in order + sorted(chosen.keys() - set(order)):
            if hasattr(self.parts, name):
                raise OnavError(
                    f"torch keeps the name {name} for itself. Name the input otherwise."
                )
            cls, options = chosen[name]
            own = {key: value for key, value in imposed.items() if key in option_names(cls)}
            self.parts[name] = cls(spec, **options | own)
        self.reads = tuple(dict.fromkeys(s for part in self.inputs.values() for s in part.streams))
        """Every stream that the parts are made from."""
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
        self.step_table = (
            nn.Embedding(spec.max_steps, width) if step_embedding == "learned" else None
        )
        after_sum = (nn.LayerNorm(width), nn.Dropout(dropout))
        self.after_sum = nn.Sequential(*(after_sum if join == "sum" else ()))

    @property
    def inputs(self) -> dict[str, InputModule]:
        return cast(dict[str, InputModule], dict(self.parts.items()))

    def forward(self, steps: Steps) -> tuple[Tensor, Shared]:
        """Tokens [N, D] for the N real steps, and each part by name with what the modules offer."""
        shared: Shared = {}
        inputs, index = self.inputs, steps.packed("index")
        for module in inputs.values():
            module.offer(steps, shared)
        for name, module in inputs.items():
            part = shared[name] = module.read(steps, shared)
            if part.shape != (len(index), module.width):
                raise OnavError(
                    f"The input {name} must give [N, {module.width}] for N steps, since that is "
                    f"its width. It gave {list(part.shape)} for {len(index)}."
                )
        parts = [shared[name] for name in inputs]
        joined = torch.stack(parts).sum(0) if self._join == "sum" else torch.cat(parts, dim=-1)
        tokens = self.projection(joined)
        if self.step_table is not None:
            tokens = tokens + self.step_table(index.clamp(max=self.step_table.num_embeddings - 1))
        elif self._step_embedding == "sinusoidal":
            tokens = tokens + sinusoids(index, self._width)
        return self.after_sum(tokens), shared
