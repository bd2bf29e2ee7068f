"""What differs between the kinds of vision-language model that can read an episode."""

import math
from typing import Any

import torch
from torch import Tensor

from onav.encoders.vlm.frame_attention import attend_across_frames
from onav.support.errors import OnavError

Grid = tuple[int, int]
"""The rows and columns of one image's tokens."""


class Family:
    """A kind of model whose language model attends causally, to images as to text.

    Args:
        config: The model's configuration.
    """

    position_axes = 1
    marks_before_image = 1
    """So many tokens open an image, and one closes it."""
    language_model = "language_model"
    """The name of the attribute that holds the language model."""
    depth_of_tower = "num_hidden_layers"
    """The name of the setting that counts the vision tower's layers."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def pixels_a_token(self) -> int:
        """Return the side of the square of pixels that one token stands for."""
        raise NotImplementedError

    def keep_layers(self, layers: int | None, vision_layers: int | None) -> None:
        """Change the configuration to that of the model's first layers."""
        text = self.config.text_config
        if layers:
            _require_at_most(layers, text.num_hidden_layers, "layers", "language model")
            text.num_hidden_layers = layers
            if getattr(text, "layer_types", None):
                text.layer_types = text.layer_types[:layers]
        if vision_layers:
            most = getattr(self.config.vision_config, self.depth_of_tower)
            _require_at_most(vision_layers, most, "vision_layers", "vision tower")
            setattr(self.config.vision_config, self.depth_of_tower, vision_layers)

    def set_frame_tokens(self, processor: Any, tokens: int | None) -> None:
        """Make the processor give each frame so many tokens, or else the model's usual number."""
        raise NotImplementedError

    def grid_for(self, image_processor: Any, height: int, width: int) -> Grid:
        """Return the rows and columns of the tokens that a frame of this size becomes."""
        raise NotImplementedError

    def prepare_tower(self, tower: Any) -> None:
        """Make a tower ready for `tokens_of`."""

    def tokens_of(self, tower: Any, images: Any) -> Tensor:
        """Return [N, rows, columns, F] for what the image processor made of N frames."""
        raise NotImplementedError

    def language_options(self, deeper: list[Tensor]) -> dict[str, Any]:
        """Return the arguments that hand over what later layers get of images, [L, D] each."""
        return {}


def _require_at_most(asked: int, most: int, option: str, part: str) -> None:
    if asked > most:
        raise OnavError(f"`{option}` is {asked}, and the model's {part} has {most}.")


class SmolVLM(Family):
    """SmolVLM and Idefics3, which squash a frame into a square."""

    marks_before_image = 2
    language_model = "text_model"

    @property
    def pixels_a_token(self) -> int:
        return int(self.config.vision_config.patch_size * self.config.scale_factor)

    def set_frame_tokens(self, processor: Any, tokens: int | None) -> None:
        widest = self.config.vision_config.image_size // self.pixels_a_token
        allowed = [side**2 for side in range(1, widest + 1)]
        tokens = tokens or allowed[-1]
        if tokens not in allowed:
            raise OnavError(
                f"This model makes a square of a frame, so `frame_tokens` is one of "
                f"{', '.join(map(str, allowed))}, and not {tokens}."
            )
        processor.image_seq_len = tokens
        images = processor.image_processor
        images.do_image_splitting = False
        images.do_resize = False  # That would first enlarge the frame, in order to split it.
        images.max_image_size = {"longest_edge": math.isqrt(tokens) * self.pixels_a_token}

    def grid_for(self, image_processor: Any, height: int, width: int) -> Grid:
        side = image_processor.max_image_size["longest_edge"] // self.pixels_a_token
        return side, side

    def tokens_of(self, tower: Any, images: Any) -> Tensor:
        (pixels,) = images["pixel_values"]
        patches = tower.vision_model(pixel_values=pixels.to(tower.dtype)).last_hidden_state
        tokens: Tensor = tower.connector(patches)
        return tokens.unflatten(1, (math.isqrt(tokens.shape[1]), -1))


class QwenVL(Family):
    """Qwen2-VL and Qwen2.5-VL, whose positions count time, rows and columns."""

    position_axes = 3
    depth_of_tower = "depth"

    @property
    def pixels_a_token(self) -> int:
        vision = self.config.vision_config
        return int(vision.patch_size * vision.spatial_merge_size)

    def set_frame_tokens(self, processor: Any, tokens: int | None) -> None:
        if tokens:
            images = processor.image_processor
            area = tokens * self.pixels_a_token**2
            images.size = type(images.size)(shortest_edge=area, longest_edge=area)

    def grid_for(self, image_processor: Any, height: int, width: int) -> Grid:
        blank = torch.zeros(3, height, width, dtype=torch.uint8)
        return self._grid_of(image_processor([blank], input_data_format="channels_first"))

    def _grid_of(self, images: Any) -> Grid:
        patches = images["image_grid_thw"][0]
        _, rows, columns = (patches // self.config.vision_config.spatial_merge_size).tolist()
        return rows, columns

    def prepare_tower(self, tower: Any) -> None:
        attend_across_frames(tower.visual)

    def tokens_of(self, tower: Any, images: Any) -> Tensor:
        patches = images["image_grid_thw"]
        pixels = images["pixel_values"].to(tower.dtype)
        output = tower.visual(pixels, grid_thw=patches.to(pixels.device), frames=len(patches))
        return self._features_in(output).unflatten(0, (len(patches), *self._grid_of(images)))

    def _features_in(self, output: Any) -> Tensor:
        features: Tensor = output.pooler_output
        return features


class Qwen3VL(QwenVL):
    """Qwen3-VL, whose first language layers each get further features of an image."""

    def keep_layers(self, layers: int | None, vision_layers: int | None) -> None:
        super().keep_layers(layers, vision_layers)
        vision = self.config.vision_config
        tapped = vision.deepstack_visual_indexes
        vision.deepstack_visual_indexes = [layer for layer in tapped if layer < vision.depth]

    def _features_in(self, output: Any) -> Tensor:
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=-1)

    def language_options(self, deeper: list[Tensor]) -> dict[str, Any]:
        if not deeper:
            return {}
        # The features are zeros at text, so they can be added everywhere.
        everywhere = deeper[0].new_ones((1, len(deeper[0])), dtype=torch.bool)
        return {"visual_pos_masks": everywhere, "deepstack_visual_embeds": deeper}


_FAMILIES: dict[str, type[Family]] = {
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
    "qwen2_vl": QwenVL,
    "qwen2_5_vl": QwenVL,
    "qwen3_vl": Qwen3VL,
}


def family_of(config: Any, name: str) -> Family:
    """Return a model's family, or refuse a model that cannot read an episode as one sequence."""
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    others = sorted(kinds - {"full_attention"})
    if not hasattr(config, "vision_config"):
        reason = "it does not read both images and text"
    elif others:
        reason = f"it has layers of {others[0].replace('_', ' ')}, which keep no whole cache"
    elif config.model_type not in _FAMILIES:
        reason = f"onav does not know how a model of the type {config.model_type} lays images out"
    else:
        return _FAMILIES[config.model_type](config)
    raise OnavError(
        f"{name} cannot be a policy: {reason}. Name a model of the type {', '.join(_FAMILIES)}."
    )
