"""The pipeline that training uses: a recipe's augmentation, and then its transforms."""

from collections.abc import Iterable, Sequence
from typing import Any

from onav.data.pipeline import Pipeline
from onav.formats.inputs import Inputs
from onav.formats.policy import PolicyCard
from onav.policies.base import BasePolicy
from onav.policies.building import learning_pipeline, whole_pipeline
from onav.policies.losses.chosen import mirror_of
from onav.policies.losses.loss import Loss
from onav.spec.recipe import Recipe
from onav.spec.streams import GOAL_TEXT
from onav.support.components import Component
from onav.support.errors import OnavError


def _image_augmentation(recipe: Recipe, inputs: Inputs, needs: Sequence[str]) -> Component:
    needed = ((name, inputs.streams[name]) for name in needs)
    images = [name for name, stream in needed if stream.is_image and stream.per == "step"]
    if not images:
        raise OnavError(
            "Jitter, shift, crop and blur need frames, and the policy reads none. Train on "
            "frames with backbone.mode frozen or tuned, or turn them off: --augmentation "
            "'{jitter: [0, 0, 0, 0], shift: 0, crop: 1, blur: 0}'."
        )
    if recipe.augmentation.moves_pixels and recipe.auxiliary.segmentation:
        raise OnavError(
            "augmentation.shift and crop would move frames off the segmentation targets."
        )
    class_path = "onav.data.image_augmentation.ImageAugmentation"
    return {"class_path": class_path, "streams": images, "settings": recipe.augmentation}


def training_pipeline(
    recipe: Recipe, card: PolicyCard, policy: BasePolicy, losses: Iterable[Loss]
) -> Pipeline:
    """Return the policy's pipeline, with the recipe's augmentation before its transforms."""
    inputs = card.inputs
    needs = learning_pipeline(whole_pipeline(card), policy).needs
    transforms = list(recipe.transforms)
    mirrors: dict[str, Any] = {}
    if recipe.augmentation.changes_images:
        transforms.insert(0, _image_augmentation(recipe, inputs, needs))
    if noise := recipe.augmentation.pose_noise:
        transforms.insert(0, {"class_path": "onav.data.transforms.PoseNoise", "deviation": noise})
    if noise := recipe.augmentation.text_noise:
        if GOAL_TEXT not in inputs.streams or inputs.streams[GOAL_TEXT].kind != "vector":
            raise OnavError("augmentation.text_noise needs data with a pooled text encoder.")
        transforms.insert(0, {"class_path": "onav.data.transforms.TextNoise", "longest": noise})
    if recipe.augmentation.mirror:
        transforms.insert(0, {"class_path": "onav.data.transforms.Mirror"})
        for protocol in inputs.protocols:
            suite = inputs.sensor_suite(needs, protocol)
            for name, sensor in suite.sensors.items():
                if mirrors.get(name, True):  # Every task must allow it.
                    mirrors[name] = mirror_of(sensor, inputs.streams[name])
        mirrors |= {loss.key: mirror_of(loss, loss.stream) for loss in losses}
    known = {name: mirror for name, mirror in mirrors.items() if mirror}
    whole = whole_pipeline(card, transforms, known)
    return learning_pipeline(whole, policy)
