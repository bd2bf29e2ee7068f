"""From onav_rim's training_config.yaml to the options of an onav policy."""

from pathlib import Path
from typing import Any

from onav.support.components import Component
from onav.support.errors import OnavError
from onav.support.settings import read_yaml

_REQUIRED = object()

_TIMM_NAMES = {
    "resnet50_clip": "timm/resnet50_clip_gap.openai",
    "resnet50_imagenet": "timm/resnet50.tv_in1k",
    "resnet18_imagenet": "timm/resnet18.tv_in1k",
    "None": None,
}

_ONLY_VALUE = {
    "MODEL.USE_SEMANTICS": False,
    "MODEL.SEM_FT_ENCODER.type": None,
    "MODEL.num_ft_views": 1,
    "MODEL.num_actions": 6,
    "MODEL.encoder_add_objgoal": True,
    "MODEL.DEPTH_ENCODER.backbone": "resnet50",
    "MODEL.STATE_ENCODER.hidden_act": "gelu",
}
"""onav can represent these settings only at these values."""


class RunConfig:
    """The settings of one of onav_rim's runs."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise OnavError(f"The run's settings are not at {path}. Name that file with --config.")
        self.path = path
        self.content = read_yaml(path)

    def get(self, dotted: str, default: Any = _REQUIRED) -> Any:
        value: Any = self.content
        for key in dotted.split("."):
            if not isinstance(value, dict) or key not in value:
                if default is _REQUIRED:
                    raise OnavError(f"{self.path} has no {dotted}. Is it a training_config.yaml?")
                return default
            value = value[key]
        return value

    def choose(self, dotted: str, meanings: dict[Any, Any], default: Any = _REQUIRED) -> Any:
        """Return what a setting's value means in onav, or refuse a value that has no meaning."""
        value = self.get(dotted, default)
        if value not in list(meanings):  # A value from YAML may be unhashable.
            raise OnavError(
                f"{self.path}: onav cannot represent {dotted} = {value}. It can take "
                f"{' or '.join(map(str, meanings))}."
            )
        return meanings[value]

    @property
    def rgb_model(self) -> str | None:
        return self.choose("MODEL.RGB_ENCODER.cnn_type", _TIMM_NAMES)

    def policy(self, max_steps: int) -> Component:
        for dotted, value in _ONLY_VALUE.items():
            self.choose(dotted, {value: None}, default=value)
        shared = self._shared_options()
        memories = {
            "NavILRecurrentNet": self._recurrent,
            "NavILTransformer": lambda: self._transformer(max_steps),
            "NavImapSingleTransformer": lambda: self._rim(max_steps),
        }
        memory_options = self.choose("MODEL.model_class", memories)
        return memory_options() | shared

    def _shared_options(self) -> Component:
        depth_kinds = {"VlnResnetDepthEncoder": True, "None": False}
        used = {
            "depth": self.choose("MODEL.DEPTH_ENCODER.cnn_type", depth_kinds),
            "rgb": self.rgb_model,
            "gps": self.get("MODEL.USE_GPS"),
            "compass": self.get("MODEL.USE_COMPASS"),
            "goal": True,
            "previous_action": self.get("MODEL.SEQ2SEQ.use_prev_action"),
        }
        joins = {"concat": "concat", "concat_linear": "project", "add": "sum"}
        options = {
            "width": self.get("MODEL.hidden_size"),
            "inputs": [name for name, is_used in used.items() if is_used],
            "join": self.choose("MODEL.encoder_type", joins),
        }
        for sensor in ("rgb", "depth"):
            if used[sensor]:
                options[f"{sensor}_width"] = self.get(f"MODEL.{sensor.upper()}_ENCODER.output_size")
        has_mlp_head = self.get("MODEL.action_clf_class") == "ClsPrediction"
        return options | {
            "zero_pose": self.get("DATASET.gpscompass_noise_type", None) == "zero",
            "action_head": "mlp" if has_mlp_head else "linear",
            "dropout": self.get("MODEL.dropout_rate"),
        }

    def _recurrent(self) -> Component:
        classes = {name: f"onav.policies.{name}" for name in ("GRU", "LSTM")}
        return {
            "class_path": self.choose("MODEL.STATE_ENCODER.rnn_type", classes),
            "layers": self.get("MODEL.STATE_ENCODER.num_recurrent_layers"),
        }

    def _transformer(self, max_steps: int) -> Component:
        learned = self.get("MODEL.STATE_ENCODER.learnable_step_embedding")
        if learned:
            self.choose("MODEL.STATE_ENCODER.max_steps", {max_steps: None})
        return {
            "class_path": "onav.policies.Transformer",
            "layers": self.get("MODEL.STATE_ENCODER.num_hidden_layers"),
            "heads": self.get("MODEL.STATE_ENCODER.num_attention_heads"),
            "feedforward": self.get("MODEL.STATE_ENCODER.intermediate_size"),
            "step_embedding": "learned" if learned else "sinusoidal",
        }

    def _rim(self, max_steps: int) -> Component:
        tokens = {"single": "shared", "multi": "learned"}
        return self._transformer(max_steps) | {
            "class_path": "onav.policies.RIM",
            "grid": self.get("MODEL.MAP_ENCODER.imap_size"),
            "cell_tokens": self.choose("MODEL.MAP_ENCODER.token_embed_type", tokens),
            "cell_positions": self.get("MODEL.MAP_ENCODER.encode_position"),
            "pose_in_attention": self.get("MODEL.STATE_ENCODER.add_pos_attn"),
        }
