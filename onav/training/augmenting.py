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
from onav.spec.streams import goal_streams
from onav.support.components import Component
from onav.support.errors import OnavError


def training_pipeline(
    recipe: Recipe, card: PolicyCard, policy: BasePolicy, losses: Iterable[Loss]
) -> Pipeline:
    """Return the policy's pipeline, with the recipe's augmentation before its transforms."""
    settings = recipe.augmentation
    needs = learning_pipeline(whole_pipeline(card), policy).needs
    augmentations: list[Component] = []
    mirrors = {}
    if settings.mirror:
        augmentations.append({"class_path": "onav.data.transforms.Mirror"})
        mirrors = _mirrors(card.inputs, needs, losses)
    if settings.text_noise:
        augmentations.append(_text_noise(recipe, card.inputs))
    if settings.pose_noise:
        class_path = "onav.data.transforms.PoseNoise"
        augmentations.append({"class_path": class_path, "deviation": settings.pose_noise})
    if settings.changes_images:
        augmentations.append(_image_augmentation(recipe, card.inputs, needs))
    whole = whole_pipeline(card, [*augmentations, *recipe.transforms], mirrors)
    for transform in whole.transforms:
        transform.check_for_training()
    return learning_pipeline(whole, policy)


def _mirrors(inputs: Inputs, needs: Sequence[str], losses: Iterable[Loss]) -> dict[str, Any]:
    """Return how to mirror each sensor's stream and each loss's target, where that is known."""
    mirrors: dict[str, Any] = {}
    for protocol in inputs.protocols:
        for name, sensor in inputs.sensor_suite(needs, protocol).sensors.items():
            if mirrors.get(name, True):  # Every task must allow it.
                mirrors[name] = mirror_of(sensor, inputs.streams[name])
    mirrors |= {loss.key: mirror_of(loss, loss.stream) for loss in losses}
    return {name: mirror for name, mirror in mirrors.items() if mirror}


def _text_noise(recipe: Recipe, inputs: Inputs) -> Component:
    texts = goal_streams(inputs.streams, "text")
    if not texts or any(inputs.streams[name].kind != "vector" for name in texts):
        raise OnavError("augmentation.text_noise needs data with a pooled text encoder.")
    return {
        "class_path": "onav.data.transforms.TextNoise",
        "longest": recipe.augmentation.text_noise,
    }


def _image_augmentation(recipe: Recipe, inputs: Inputs, needs: Sequence[str]) -> Component:
    streams = inputs.streams
    images = [name for name in needs if streams[name].is_image and streams[name].per == "step"]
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
