"""A recipe's auxiliary losses, with their heads, once the data is known to hold their targets."""

from onav.data.agreement import PackedOtherwise
from onav.data.corpus import Corpus
from onav.formats.dataset import Dataset
from onav.policies.base import BasePolicy
from onav.policies.losses.chosen import build_losses, chosen_losses, recorded_losses
from onav.policies.losses.loss import Loss
from onav.policies.policy import Policy
from onav.spec.data_spec import DataSpec
from onav.spec.recipe import Recipe
from onav.support.components import Component, code_of
from onav.support.errors import OnavError
from onav.support.fingerprints import list_differences
from onav.support.sharing import shareable


def auxiliary_losses(
    recipe: Recipe, policy: BasePolicy, corpus: Corpus, allows_edits: bool
) -> dict[str, tuple[Loss, float]]:
    """Return each loss with its weight.

    With `allows_edits`, a user's loss may have changed since its targets were packed.
    """
    spec = DataSpec(corpus.inputs.protocol, corpus.inputs.streams, tuple(corpus.categories))
    chosen = chosen_losses(recipe)
    weighted = {}
    for name, loss in build_losses(recipe, spec).items():
        if not isinstance(policy, Policy):
            raise OnavError(
                f"The {name} loss reads the features of an onav.policies.Policy, and "
                f"{type(policy).__name__} is none. Set its weight to 0, or compute it in "
                "`compute_loss`."
            )
        _require_targets(recipe, name, loss, corpus, allows_edits)
        loss.build(policy)
        _, weight = chosen[name]
        weighted[name] = (loss, weight)
    return weighted


def _require_targets(
    recipe: Recipe, name: str, loss: Loss, corpus: Corpus, allows_edits: bool
) -> None:
    users_losses, _ = recorded_losses(recipe)
    own = users_losses.get(name)
    weight = f"losses.{name}.weight" if own else f"auxiliary.{name}"
    if not loss.source:
        for dataset in corpus.datasets:
            if not _has_targets(dataset, name, loss, own):
                cure = "if it came from `onav pack`, pack it again"
                if dataset.codecs:
                    cure = "run `onav encode` on it"
                raise PackedOtherwise(
                    f"{dataset.folder} has no targets for the {name} task. Set {weight} to 0, or "
                    f"{cure} with this recipe."
                )
            if own and not allows_edits:
                _require_unchanged(dataset, name, own)
    if loss.needs_pose:
        corpus.require_poses(f"The {name} task", f"Set {weight} to 0.")


def _as_packed(dataset: Dataset, name: str) -> Component:
    packed: Component = dataset.manifest.made_by.get("losses", {}).get(name, {})
    return packed


def _has_targets(dataset: Dataset, name: str, loss: Loss, own: Component | None) -> bool:
    stored = dataset.manifest.targets.get(loss.key)
    if own is None:
        return stored is not None
    is_same_class = _as_packed(dataset, name).get("class_path") == own["class_path"]
    return is_same_class and stored == loss.stream


def _require_unchanged(dataset: Dataset, name: str, own: Component) -> None:
    then = shareable(_as_packed(dataset, name))
    changes = list_differences(then, shareable(own), f"in {dataset.folder}", "now")
    code_then = dataset.manifest.made_by.get("code_of_losses", {})
    for module, digest in code_of([own]).items():
        if code_then.get(module, digest) != digest:
            changes += f"\n  the module {module} was edited"
    if changes:
        raise OnavError(
            f"The {name} loss has changed since its targets were packed. Pack again, or if the "
            f"change alters no target, add --allow_edits.{changes}"
        )
