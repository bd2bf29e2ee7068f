"""From frames to a vision-language model's tokens, inside a policy or ahead of training."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from onav.encoders.encoder import Encoder
from onav.encoders.vlm.base_model import BaseModel, leave_out_of_state
from onav.encoders.vlm.families import Grid
from onav.encoders.vlm.files import pinned
from onav.spec.protocol import Camera
from onav.spec.streams import Modality
from onav.support.components import Component
from onav.support.errors import OnavError
from onav.support.settings import PositiveInt

_TOKENS_AT_ONCE = {"cpu": 512, "cuda": 4096}
"""The tower holds the activations of so many tokens' frames at a time, and at least of one."""


class Tower(nn.Module):
    """Runs a model's own image processor, and then its vision tower."""

    def __init__(self, base: BaseModel, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._family = base.family
        self._family.prepare_tower(model)
        self._processor = base.processor.image_processor

    def grid_for(self, height: int, width: int) -> Grid:
        """Return the rows and columns of the tokens that a frame of this size becomes."""
        return self._family.grid_for(self._processor, height, width)

    def forward(self, frames: Tensor) -> Tensor:
        """Return the tokens [N, rows, columns, F] of uint8 frames [N, H, W, 3].

        If the tower learns, all but the last chunk of frames is computed again for the gradient.
        """
        _, height, width, _ = frames.shape
        rows, columns = self.grid_for(height, width)
        side = self._family.pixels_a_token
        tokens_of = partial(
            self._tokens, is_resized=(height, width) != (rows * side, columns * side)
        )
        at_once = _TOKENS_AT_ONCE[frames.device.type] // (rows * columns)
        *earlier, last = frames.split(max(1, at_once))
        learns = any(weight.requires_grad for weight in self.parameters())
        if learns and torch.is_grad_enabled():
            tokens = [checkpoint(tokens_of, chunk, use_reentrant=False) for chunk in earlier]
        else:
            tokens = [tokens_of(chunk) for chunk in earlier]
        return torch.cat([*tokens, tokens_of(last)])

    def _tokens(self, frames: Tensor, is_resized: bool) -> Tensor:
        """Frames are resized on the host, since a GPU's filters would give other pixels."""
        device = frames.device
        if is_resized:
            frames = frames.cpu()
        with torch.autocast(device.type, enabled=False):
            images = self._processor(
                list(frames.movedim(3, 1)),
                input_data_format="channels_first",
                disable_grouping=False,
                return_tensors="pt",
            )
        images["pixel_values"] = images["pixel_values"].to(device)
        return self._family.tokens_of(self.model, images)


class VisionTower(Encoder):
    """The tokens that a `VLM` makes of a frame, for computing them once if its tower is frozen.

    Its weights are not stored, and come from the model's files whenever it runs.

    Args:
        sensor: The modality of the frames, which must be `rgb`.
        camera: The camera that the frames come from.
        model: The policy's `model`.
        revision: The policy's `revision`.
        commit: onav fills in the commit that the revision was at first.
        digest: onav fills it in from the model's files, and refuses them if they change.
        frame_tokens: The number of tokens for each frame, as for the policy.
        vision_layers: How many of the tower's first layers are kept. By default all are.
    """

    kind = "tokens"
    only_encodes = "frames"

    def __init__(
        self,
        sensor: Modality,
        camera: Camera,
        *,
        model: str,
        revision: str | None = None,
        commit: str | None = None,
        digest: str | None = None,
        frame_tokens: PositiveInt | None = None,
        vision_layers: PositiveInt | None = None,
    ) -> None:
        super().__init__(sensor, camera)
        if sensor != "rgb":
            raise OnavError(f"A VisionTower reads colour frames, and not {sensor}.")
        base = BaseModel(model, commit or revision, digest, frame_tokens)
        self.tower = Tower(base, base.taken_apart(base.load(1, vision_layers)).tower)
        leave_out_of_state(self, [name for name, _ in self.named_parameters()])

    @classmethod
    def options_to_store(cls, options: Component, earlier: Component) -> Component:
        return pinned(options, earlier)

    def forward(self, batch: Tensor) -> Tensor:
        tokens: Tensor = self.tower(batch)
        return tokens
