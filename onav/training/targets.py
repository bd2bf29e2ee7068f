"""Whether the data holds what a recipe's losses need."""

from onav.data.corpus import Corpus
from onav.formats.dataset import Dataset
from onav.policies.losses.chosen import recorded_losses
from onav.policies.losses.loss import Loss
from onav.spec.recipe import Recipe
from onav.support.components import Component, code_of
from onav.support.errors import OnavError
from onav.support.fingerprints import list_differences
from onav.support.sharing import shareable


def require_targets(
    recipe: Recipe, name: str, loss: Loss, corpus: Corpus, allows_edits: bool
) -> None:
    """With `allows_edits`, a user's loss may have changed since its targets were packed."""
    weight = f"losses.{name}.weight" if name in recipe.losses else f"auxiliary.{name}"
    own = recorded_losses(recipe)[0].get(name)
    for dataset in () if loss.source else corpus.datasets:
        if not _has_targets(dataset, name, loss, own):
            cure = "if it came from `onav pack`, pack it again"
            if dataset.codecs:
                cure = "run `onav encode` on it"
            raise OnavError(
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
