"""The settings that have no effect in a run, given its policy, its data and its schedule."""

from collections.abc import Iterator

from onav.data.corpus import Corpus
from onav.data.pipeline import Pipeline
from onav.policies.base import BasePolicy
from onav.policies.idle_options import WHAT_IS_READ, idle_options
from onav.policies.options import spelt_out
from onav.policies.policy import Policy
from onav.policies.vlm.idle_options import idle_vlm_options
from onav.policies.vlm.policy import VLM
from onav.spec.effects import Idle, idle_in_training
from onav.spec.recipe import Recipe
from onav.support.components import import_class
from onav.training.gpu_paths import can_pack_attention, can_replay_steps


def idle_settings(
    recipe: Recipe, policy: BasePolicy, pipeline: Pipeline, corpus: Corpus, schedule_steps: int
) -> list[Idle]:
    """Return them all. `pipeline` is the one that training uses."""
    return [
        *idle_in_training(recipe),
        *_idle_in_schedule(recipe, schedule_steps),
        *_idle_with_policy(recipe, policy),
        *_idle_in_pipeline(recipe, policy, pipeline),
        *_idle_with_data(recipe, corpus),
    ]


def _idle_in_schedule(recipe: Recipe, steps: int) -> Iterator[Idle]:
    """Yield what would act only after a schedule of so many steps, if that cannot be extended."""
    if recipe.schedule.decay == "none":
        return
    if recipe.backbone.mode == "tuned" and recipe.backbone.frozen_steps >= steps:
        reason = f"as tuned, since backbone.frozen_steps covers all {steps:,} steps"
        for name in ("mode", "frozen_steps"):
            yield Idle(f"backbone.{name}", reason, ("schedule",))
    if recipe.dagger.rounds == 1:
        yield Idle("dagger.decay", "in a single round", ("dagger.rounds",))


def _idle_with_policy(recipe: Recipe, policy: BasePolicy) -> Iterator[Idle]:
    if isinstance(policy, Policy):
        yield from idle_options(policy, spelt_out(recipe.policy))
    if isinstance(policy, VLM):
        yield from idle_vlm_options(spelt_out(recipe.policy))
    if recipe.cuda_graphs is True and not can_replay_steps(policy):
        yield Idle("cuda_graphs", "but on RIM", is_harmless=True)
    if recipe.packed_attention and not can_pack_attention(policy):
        yield Idle("packed_attention", "but on a Transformer without recency", is_harmless=True)


def _idle_in_pipeline(recipe: Recipe, policy: BasePolicy, pipeline: Pipeline) -> Iterator[Idle]:
    """Yield the transforms and the augmentations that change nothing that the policy reads."""
    read = [pipeline.sources[name] for name in pipeline.needs]
    if not (policy.reads_pose or pipeline.reads_pose or recipe.auxiliary.view):
        deciding = (*WHAT_IS_READ, "auxiliary.view")
        yield Idle("augmentation.pose_noise", "on a policy that reads no pose", deciding)
    if not any(stream.goal == "text" for stream in read):
        yield Idle("augmentation.text_noise", "on a policy that reads no text", WHAT_IS_READ)
    if not any(stream.kind == "color" for stream in read):
        for name in ("jitter", "blur"):
            yield Idle(f"augmentation.{name}", "on a policy that reads no colour", WHAT_IS_READ)
    for transform in recipe.transforms:
        cls = import_class(transform["class_path"], object)
        if not pipeline.applies(cls):
            reason = f"through {cls.__name__}, since the policy reads nothing that it changes"
            yield Idle("transforms", reason, ("policy",))


def _idle_with_data(recipe: Recipe, corpus: Corpus) -> Iterator[Idle]:
    for name in recipe.frames.keys() - corpus.inputs.frames.keys():
        reason = "since the data never held such frames"
        yield Idle(f"frames.{name}", reason, ("backbone", f"encoders.{name}"))
    if recipe.hindsight and not corpus.before_hindsight:
        reason = "on data that has goals, unless hindsight.when is always"
        yield Idle("hindsight", reason, is_harmless=True)
    if all(stored.entry.success is None for stored in corpus.demonstrations):
        yield Idle("subset.only_successful", "on data that records no success or failure")
