"""`onav import-rim checkpoint`."""

import re
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

from onav.contrib.onav_rim.assumptions import GOALS, PROTOCOL, assumed_inputs
from onav.contrib.onav_rim.config import RunConfig
from onav.encoders.foreign_weights import read_foreign_weights
from onav.encoders.perception import Perception
from onav.encoders.weights import load_weights, with_prefix
from onav.formats.policy import PolicyCard, Training
from onav.ingest.template import template_of
from onav.jobs.outputs import Output
from onav.policies.building import new_policy
from onav.policies.inputs.goals import GOAL_VECTORS, GoalVectors
from onav.policies.policy import Policy
from onav.policies.saved import SavedPolicy
from onav.spec.protocol import Protocol, load_protocol
from onav.support.components import Component, with_defaults
from onav.support.errors import OnavError, log
from onav.support.files import local_path
from onav.support.fingerprints import fingerprint
from onav.support.process_state import public_function
from onav.support.trust import honours_trust_code

_RGB_BACKBONE = "rgb_encoder.backbone."
_DEPTH_BACKBONE = "depth_encoder.visual_encoder."
_AUXILIARY_HEADS = ("vis_pred_layer.", "map_pred_layer.", "sem_pred_layer.")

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


@public_function
@honours_trust_code
def import_rim_checkpoint(
    source: str | Path,
    out: str | Path,
    *,
    config: str | Path | None = None,
    like: str | Path | None = None,
    goal_vectors: str | Path | None = None,
    trust_code: bool = False,
) -> None:
    """Turn an onav_rim checkpoint, with the frozen backbones in it, into a policy folder.

    Args:
        source: The checkpoint file.
        out: The policy folder to write.
        config: The checkpoint's settings. By default they are in ../logs/training_config.yaml.
        like: A policy or a recipe, whose encoders and protocol replace the backbones and MP3D's.
        goal_vectors: The checkpoint's obj_embed_file, as .npz or .json.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
    """
    path = local_path(source)
    folder = Output(out, "import-rim checkpoint", [source, config, like, goal_vectors]).folder
    if folder.is_dir() and any(folder.iterdir()):
        raise OnavError(f"{folder} is not empty. Choose another --out.")
    theirs = {name.removeprefix("module."): x for name, x in read_foreign_weights(path).items()}
    run = RunConfig(Path(config or path.absolute().parent.parent / "logs" / "training_config.yaml"))

    perception = None
    protocol = load_protocol(PROTOCOL)
    if like is not None:
        template = template_of(like)
        perception = template.perception
        protocol = template.protocol
    options = with_defaults(run.policy(protocol.max_steps), Policy)
    if perception is None:  # It is built only now, so that settings are refused at once.
        perception = _backbones(theirs, run, protocol, path)
    weights = _with_goal_vectors(_renamed(theirs), run, goal_vectors)
    widths = _feature_widths(weights)
    card = PolicyCard(
        policy=options,
        goals=GOALS,
        goal_vector_size=weights[GOAL_VECTORS].shape[1] if GOAL_VECTORS in weights else None,
        inputs=assumed_inputs(widths, perception, path),
        training=_training_of(run, path),
    )
    policy = new_policy(card)
    load_weights(policy, weights, f"{path} does not match {run.path}")

    if any(name.startswith(_AUXILIARY_HEADS) for name in theirs):
        log.info("The auxiliary heads serve only training, and are left behind.")
    unknown = sorted(widths.keys() - card.inputs.encoders.keys())
    if unknown:
        log.warning(
            f"{path} holds no backbone for {' or '.join(unknown)}, so the policy can be validated "
            "and fine-tuned but cannot act. --like supplies encoders."
        )
    with tempfile.TemporaryDirectory() as staging:
        perception.save_weights(Path(staging))
        SavedPolicy(card, policy.state_dict(), Path(staging)).save(folder)


def _backbones(
    theirs: dict[str, Tensor], run: RunConfig, protocol: Protocol, path: Path
) -> Perception:
    """Build the encoders whose frozen weights the checkpoint holds."""
    rgb = with_prefix(theirs, _RGB_BACKBONE)
    depth = with_prefix(theirs, _DEPTH_BACKBONE)
    components: dict[str, Component] = {}
    if rgb:
        timm_options = {"name": run.rgb_model, "preprocessing": "onav_rim"}
        components["rgb"] = {"class_path": "onav.encoders.Timm", **timm_options}
    if depth:
        components["depth"] = {"class_path": "onav.encoders.DDPPODepth"}
    perception = Perception(components, protocol)
    if rgb:
        model: Any = perception.encoders["rgb"].get_submodule("model")
        if "clip" in str(run.rgb_model):
            from timm.models.byobnet import checkpoint_filter_fn

            rgb = checkpoint_filter_fn({f"visual.{name}": x for name, x in rgb.items()}, model)
        load_weights(model, rgb, f"The RGB backbone in {path} is not {run.rgb_model}")
    if depth:
        load_weights(perception.encoders["depth"], depth, f"{path} has another depth backbone")
    return perception


def _renamed(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the policy's own weights under onav's names."""
    ours = {}
    for name, tensor in theirs.items():
        if name.startswith((_RGB_BACKBONE, _DEPTH_BACKBONE, *_AUXILIARY_HEADS)):
            continue
        sensor, is_norm, _ = name.partition("_layer_norm.")
        if is_norm and f"{sensor}_encoder.visual_fc.0.weight" not in theirs:
            continue  # onav_rim builds these norms even for an input that is off.
        fused = re.fullmatch(_BLOCK + r"self_attn\.in_proj_(weight|bias)", name)
        if fused:
            block, kind = fused.groups()
            query_key, value = tensor.split(2 * len(tensor) // 3)
            ours[f"blocks.{block}.query_key.{kind}"] = query_key
            ours[f"blocks.{block}.value.{kind}"] = value
        else:
            ours[_our_name(name)] = tensor
    return ours


def _our_name(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        if re.match(pattern, name):
            return re.sub(pattern, replacement, name, count=1)
    return name  # Loading will report it.


def _with_goal_vectors(
    weights: dict[str, Tensor], run: RunConfig, file: str | Path | None
) -> dict[str, Tensor]:
    """Add the fixed vectors of the goals, if the run had any."""
    if not run.get("MODEL.obj_embed_file", None):
        if file is not None:
            raise OnavError(
                f"--goal_vectors has no effect, since {run.path} names no obj_embed_file."
            )
        return weights
    if file is None:
        raise OnavError(
            "This run took its goals from MODEL.obj_embed_file, a pickle. Save its dictionary "
            "with numpy.savez, and name that file with --goal_vectors."
        )
    ours = {name.replace("parts.goal.", "parts.goal.projection."): x for name, x in weights.items()}
    return ours | {GOAL_VECTORS: GoalVectors(Path(file)).of(GOALS)}


def _feature_widths(weights: dict[str, Tensor]) -> dict[str, int]:
    first_layers = {sensor: f"tokens.parts.{sensor}.0.weight" for sensor in ("rgb", "depth")}
    return {s: weights[name].shape[1] for s, name in first_layers.items() if name in weights}


def _training_of(run: RunConfig, path: Path) -> Training:
    step = re.search(r"step_(\d+)", path.name)
    same_but_for_seed = {k: v for k, v in run.content.items() if k not in ("SEED", "output_dir")}
    return Training(
        step=int(step[1]) if step else None,
        seed=run.get("SEED", None),
        settings={
            "onav_rim_config": fingerprint(same_but_for_seed),
            "window": run.get("DATASET.num_history_fts", None),
        },
        inflection_weight=run.get("DATASET.inflection_weight", None) or 1.0,
        stop_weight=run.get("DATASET.stop_weight", None),
    )
