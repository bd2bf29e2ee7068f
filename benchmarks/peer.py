"""onav_rim's own code, imported from a checkout, to compare with.

Its model files import Habitat and other packages that they do not use on features. Those are
replaced by stand-ins, so that nothing but torch is needed.
"""

import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import torch
import yaml

from onav.support.settings import merge

CONFIGS = {
    "rim": "onav_imap_single_transformer",
    "transformer": "onav_transformer",
    "gru": "onav_rnn",
}
_UNUSED = (
    *("habitat", "habitat.tasks", "habitat.tasks.nav", "habitat.tasks.nav.nav", "habitat.config"),
    *("habitat.tasks.nav.object_nav_task", "clip", "cv2", "jsonlines", "tensorboardX"),
    *("habitat_baselines.rl.ppo", "habitat_baselines.utils.common"),
    *("habitat_baselines.common.baseline_registry", "gym", "msgpack", "msgpack_numpy"),
)


class Config(dict[str, Any]):
    """As much of a yacs node as the models use."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    __setattr__ = dict.__setitem__  # type: ignore[assignment]

    def defrost(self) -> None:
        pass

    freeze = defrost


def _nodes(value: Any) -> Any:
    return Config({k: _nodes(v) for k, v in value.items()}) if isinstance(value, dict) else value


def load(checkout: Path, clip_visual: torch.nn.Module | None = None) -> None:
    """Make `offline_bc` importable. CLIP's weights are not fetched: `clip_visual` stands in."""
    sys.path.insert(0, str(checkout))
    for name in _UNUSED:
        sys.modules.setdefault(name, MagicMock())
    # These packages' __init__ files import every trainer.
    for name in ("", ".rl", ".rl.ddppo", ".rl.ddppo.policy", ".il"):
        package = ModuleType("habitat_baselines" + name)
        package.__path__ = [str(checkout / package.__name__.replace(".", "/"))]
        sys.modules.setdefault(package.__name__, package)
    stubs: dict[str, Any] = sys.modules
    stubs["habitat_baselines.rl.ppo"].configure_mock(Net=torch.nn.Module, Policy=torch.nn.Module)
    spaces = SimpleNamespace(
        Box=SimpleNamespace, Dict=lambda spaces: SimpleNamespace(spaces=spaces)
    )
    stubs["gym"].spaces = spaces
    stubs["clip"].load.side_effect = lambda *_, **__: (
        SimpleNamespace(visual=clip_visual or torch.nn.Sequential()),
        MagicMock(),
    )


def released_config(
    checkout: Path, kind: str, changes: dict[str, Any] | None = None
) -> dict[str, Any]:
    content = yaml.safe_load(
        (checkout / "offline_bc" / "config" / f"{CONFIGS[kind]}.yaml").read_text()
    )
    return merge(
        content,
        {"MODEL": {"DEPTH_ENCODER.ddppo_checkpoint": "NONE", "num_ft_views": 1} | (changes or {})},
    )


def build_model(config: dict[str, Any]) -> torch.nn.Module:
    from offline_bc.models import onav_imap_models, onav_vis_models

    name = config["MODEL"]["model_class"]
    module = onav_imap_models if hasattr(onav_imap_models, name) else onav_vis_models
    model: torch.nn.Module = getattr(module, name)(_nodes(config["MODEL"]), torch.device("cpu"))
    return model


def as_item(
    arrays: dict[str, np.ndarray], goal: int = 0, category: str = "chair"
) -> dict[str, Any]:
    """A demonstration as its dataset class would yield it."""
    steps = len(arrays["actions"])
    return {
        "objectgoal": goal,
        "object_category": category,
        "gps": arrays["gps"],
        "compass": arrays["compass"][:, None],
        "demonstration": arrays["actions"].astype(np.int64),
        "rgb_features": arrays["rgb"].astype(np.float32),
        "depth_features": arrays["depth"].astype(np.float32),
        "inflection_weight": np.ones(steps, np.float32),
        "step_ids": np.arange(steps),
        "num_steps": steps,
    }
