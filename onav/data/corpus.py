"""Several datasets as one list of demonstrations, and holding some out."""

from collections.abc import Sequence
from typing import NamedTuple

from onav.data.dataset import Dataset, verify_sizes
from onav.data.inputs import Inputs, require_same_inputs
from onav.data.manifest import Entry
from onav.spec.recipe import Cache, Validation
from onav.support.errors import OnavError, did_you_mean, log
from onav.support.fingerprints import fingerprint, list_differences
from onav.support.storage import Place


class Stored(NamedTuple):
    dataset: Dataset
    entry: Entry

    @property
    def name(self) -> str:
        entry = self.entry
        return f"{entry.scene}/{entry.episode_id} (sample {entry.key} of {self.dataset.folder})"


class Corpus:
    def __init__(self, folders: Sequence[Place], cache: Cache | None = None) -> None:
        if not folders:
            raise OnavError("Name at least one packed dataset.")
        self.datasets = [Dataset(folder, cache) for folder in folders]
        self.inputs = self.datasets[0].manifest.inputs
        self.fingerprints = [dataset.manifest.fingerprint for dataset in self.datasets]
        for dataset in self.datasets:
            verify_sizes(dataset)
            inputs, names = dataset.manifest.inputs, (folders[0], dataset.folder)
            require_same_inputs(self.inputs, inputs, names)
            _require_same_rules(self.inputs, inputs, names)
            self.inputs = self.inputs.joined(inputs)
        if len(set(self.fingerprints)) < len(folders):
            raise OnavError("The same dataset is named twice in --data.")
        self.demonstrations = [Stored(d, entry) for d in self.datasets for entry in d.entries]
        _warn_of_overlap(self.demonstrations)
        self.goals = sorted({stored.entry.goal for stored in self.demonstrations})
        self.categories = sorted({name for d in self.datasets for name in d.manifest.categories})

    def require_poses(self, reader: str, cure: str) -> None:
        if lacking := [stored for stored in self.demonstrations if not stored.entry.has_poses]:
            raise OnavError(
                f"{reader} reads GPS and compass, and {len(lacking)} demonstration(s) have no "
                f"poses, such as {lacking[0].name}. {cure}"
            )


def _require_same_rules(earlier: Inputs, added: Inputs, names: tuple[Place, Place]) -> None:
    """Each task has its own rules for scoring, but all need one body, camera and step."""
    same_task = next((p for p in earlier.protocols if p.task == added.protocol.task), None)
    protocols: list[object] = [same_task, added.protocol]
    if same_task is None:
        protocols = [each.protocol.without_task() for each in (earlier, added)]
    first, second = (
        {"protocol": protocol, "blocked_steps_removed": each.blocked_steps_removed}
        for protocol, each in zip(protocols, (earlier, added), strict=True)
    )
    if changes := list_differences(first, second, f"in {names[0]}", f"in {names[1]}"):
        raise OnavError(f"Datasets packed under different rules cannot be mixed.{changes}")


def _warn_of_overlap(demonstrations: list[Stored]) -> None:
    """Between datasets. Packing has named any repeats within one."""
    seen: dict[object, Stored] = {}
    repeats = []
    for stored in demonstrations:
        entry = stored.entry
        content = (entry.scene, entry.episode_id, entry.goal, entry.label_counts, entry.inflections)
        if (first := seen.setdefault(content, stored)).dataset is not stored.dataset:
            repeats.append(f"{stored.name} repeats {first.name}")
    if repeats:
        log.warning(
            f"{len(repeats):,} duplicate demonstration(s) count twice. First: {repeats[0]}."
        )


def hold_out(everything: list[Stored], wanted: Validation) -> tuple[list[Stored], list[Stored]]:
    """Training and validation demonstrations. The choice depends on their names, not the seed."""
    scenes = {stored.entry.scene for stored in everything}
    if isinstance(wanted.scenes, int):
        held_scenes = set(sorted(scenes, key=fingerprint)[: wanted.scenes])
    else:
        held_scenes = set(wanted.scenes)
        for name in held_scenes - scenes:
            raise OnavError(f"validation.scenes: no scene {name}. {did_you_mean(name, scenes)}")
    held = {i for i, stored in enumerate(everything) if stored.entry.scene in held_scenes}
    if wanted.demonstrations:

        def lot(index: int) -> str:
            entry = everything[index].entry
            return fingerprint((entry.scene, entry.episode_id, entry.crc32))

        others = sorted(set(range(len(everything))) - held)
        held.update(sorted(others, key=lot)[: wanted.demonstrations])
    if len(held) == len(everything):
        raise OnavError(
            f"Validation would hold out all {len(everything)} demonstrations of {len(scenes)} "
            "scenes. Lower validation.scenes or validation.demonstrations."
        )
    training = [stored for i, stored in enumerate(everything) if i not in held]
    return training, [everything[i] for i in sorted(held)]
