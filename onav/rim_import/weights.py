"""onav_rim's weights under onav's names."""

import re

from torch import Tensor

RGB_BACKBONE = "rgb_encoder.backbone."
DEPTH_BACKBONE = "depth_encoder.visual_encoder."
AUXILIARY_HEADS = ("vis_pred_layer.", "map_pred_layer.", "sem_pred_layer.")

_BLOCK = r"state_encoder\.layers\.(\d+)\."
_RENAMES = {
    r"(rgb|depth)_encoder\.visual_fc\.": r"tokens.parts.\1.",
    r"(rgb|depth)_layer_norm\.": r"tokens.parts.\1.2.",
    r"(gps|compass)_embedding\.(?=\d)": r"tokens.parts.\1.",
    r"(gps|compass)_embedding\.": r"tokens.parts.\1.0.",
    r"obj_categories_embedding\.": "tokens.parts.goal.",
    r"prev_action_embedding\.": "tokens.parts.previous_action.",
    r"ft_fusion_layer\.(?=\d)": "tokens.after_sum.",
    r"ft_fusion_layer\.": "tokens.projection.",
    r"step_embedding\.": "tokens.step_table.",
    r"action_distribution\.(net\.)?": "head.",
    r"state_encoder\.rnn\.": "rnn.",
    _BLOCK + r"self_attn\.out_proj\.": r"blocks.\1.output.",
    _BLOCK + r"linear1\.": r"blocks.\1.expand.",
    _BLOCK + r"linear2\.": r"blocks.\1.contract.",
    _BLOCK + r"norm1\.": r"blocks.\1.attention_norm.",
    _BLOCK + r"norm2\.": r"blocks.\1.feedforward_norm.",
    r"obs_pos_layer\.(gps|compass)_layer\.": r"\1_position.",
    r"imap_embedding\.imap_token_embedding\.": "cell_token.",
    r"imap_embedding\.imap_pos_layer\.": "cell_position.",
    r"imap_embedding\.ft_fusion_layer\.": "first_map.",
}


def renamed(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The policy's own weights. A name that is not recognised stays, so that loading reports it."""
    ours = {}
    for name, tensor in theirs.items():
        if name.startswith((RGB_BACKBONE, DEPTH_BACKBONE, *AUXILIARY_HEADS)):
            continue
        sensor, is_norm, _ = name.partition("_layer_norm.")
        if is_norm and f"{sensor}_encoder.visual_fc.0.weight" not in theirs:
            continue  # It builds these norms even for an input that is off.
        if match := re.fullmatch(_BLOCK + r"self_attn\.in_proj_(weight|bias)", name):
            query_key, value = tensor.split(2 * len(tensor) // 3)
            ours[f"blocks.{match[1]}.query_key.{match[2]}"] = query_key
            ours[f"blocks.{match[1]}.value.{match[2]}"] = value
            continue
        pattern = next((pattern for pattern in _RENAMES if re.match(pattern, name)), None)
        ours[re.sub(pattern, _RENAMES[pattern], name, count=1) if pattern else name] = tensor
    return ours
