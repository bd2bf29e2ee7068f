"""Several datasets as one list of demonstrations."""

from collections.abc import Sequence
from typing import NamedTuple

from onav.formats.dataset import Dataset, verify_sizes
from onav.formats.inputs import Inputs, require_same_inputs
from onav.formats.manifest import Entry
from onav.spec.goal_names import distinct_goals
from onav.spec.recipe import Cache
from onav.spec.streams import as_text
from onav.support.errors import OnavError, log
from onav.support.fingerprints import list_differences
from onav.support.storage import Place
from onav.tasks.task import in_words


class Stored(NamedTuple):
    """A demonstration, and the dataset that holds it."""

    dataset: Dataset
    entry: Entry

    @property
    def name(self) -> str:
        entry = self.entry
        return f"{entry.scene}/{entry.episode_id} (sample {entry.key} of {self.dataset.folder})"

    def goal_text(self, name: str) -> str:
        """Return what a stream of the goal's text holds, or else the goal's name."""
        stream = self.dataset.manifest.inputs.streams.get(name)
        if stream and stream.kind == "text":
            return as_text(self.dataset.read(self.entry)[name][0])
        return in_words(self.entry.goal)


class Corpus:
    """Datasets that may be mixed, because they were packed alike."""

    def __init__(self, data: Sequence[Place | Dataset], cache: Cache | None = None) -> None:
        if not data:
            raise OnavError("Name at least one packed dataset.")
        self.datasets = [
            each if isinstance(each, Dataset) else Dataset(each, cache) for each in data
        ]
        self.source = self.datasets[0].folder
        """Messages name this as what decided the inputs."""
        self.inputs = self.datasets[0].manifest.inputs
        self.fingerprints = [dataset.manifest.fingerprint for dataset in self.datasets]
        for dataset in self.datasets:
            verify_sizes(dataset)
            inputs = dataset.manifest.inputs
            names = (self.source, dataset.folder)
            require_same_inputs(self.inputs, inputs, names)
            _require_same_rules(self.inputs, inputs, names)
            self.inputs = self.inputs.joined(inputs)
        if len(set(self.fingerprints)) < len(data):
            raise OnavError("The same dataset is named twice in --data.")
        self.demonstrations = _demonstrations_in(self.datasets)
        _warn_of_overlap(self.demonstrations)
        self.goals = distinct_goals(sorted({stored.entry.goal for stored in self.demonstrations}))
        """It has one spelling of each goal. An entry may have another."""
        self.before_hindsight: Inputs | None = None
        """If its goals are drawn in hindsight, these are the inputs as they were packed."""
        categories = {name for dataset in self.datasets for name in dataset.manifest.categories}
        self.categories = distinct_goals(sorted(categories))

    def add_rounds(self, folders: Sequence[Place]) -> list[Stored]:
        """Add the datasets of rounds. They fit, and change no goal, category or input."""
        datasets = [Dataset(folder) for folder in folders]
        for dataset in datasets:
            verify_sizes(dataset)
        added = _demonstrations_in(datasets)
        self.datasets += datasets
        self.demonstrations += added
        return added

    @property
    def packed_inputs(self) -> Inputs:
        """Return the inputs as they were packed, without any goal that is drawn in hindsight."""
        return self.before_hindsight or self.inputs

    def require_poses(self, reader: str, cure: str) -> None:
        lacking = [stored for stored in self.demonstrations if not stored.entry.has_poses]
        if lacking:
            raise OnavError(
                f"{reader} reads GPS and compass, and {len(lacking)} demonstration(s) have no "
                f"poses, such as {lacking[0].name}. {cure}"
            )


class PolicysCorpus(Corpus):
    """A corpus with no data until rounds are added, and with the inputs of the policy there."""

    def __init__(self, policy: Place, inputs: Inputs) -> None:
        self.source = policy
        self.inputs = inputs
        self.datasets = []
        self.fingerprints = []
        self.demonstrations = []
        self.goals = []
        self.before_hindsight = None
        self.categories = []


def _demonstrations_in(datasets: Sequence[Dataset]) -> list[Stored]:
    return [Stored(dataset, entry) for dataset in datasets for entry in dataset.entries]


def _require_same_rules(earlier: Inputs, added: Inputs, names: tuple[Place, Place]) -> None:
    """Require one body, camera and step of all datasets, and one protocol within each task."""

    def rules(inputs: Inputs, protocol: object) -> dict[str, object]:
        return {"protocol": protocol, "blocked_steps_removed": inputs.blocked_steps_removed}

    same_task = [each for each in earlier.protocols if each.task == added.protocol.task]
    if same_task:
        first = rules(earlier, same_task[0].for_any_episodes())
        second = rules(added, added.protocol.for_any_episodes())
    else:
        first = rules(earlier, earlier.protocol.without_task())
        second = rules(added, added.protocol.without_task())
    changes = list_differences(first, second, f"in {names[0]}", f"in {names[1]}")
    if changes:
        raise OnavError(f"Datasets packed under different rules cannot be mixed.{changes}")


def _warn_of_overlap(demonstrations: list[Stored]) -> None:
    """Warn of repeats between datasets. Packing has named any within one."""
    seen: dict[object, Stored] = {}
    repeats = []
    for stored in demonstrations:
        entry = stored.entry
        labels = (entry.label_counts, entry.inflections) if entry.has_actions else entry.crc32
        content = (entry.scene, entry.episode_id, entry.goal, labels)
        first = seen.setdefault(content, stored)
        if first.dataset is not stored.dataset:
            repeats.append(f"{stored.name} repeats {first.name}")
    if repeats:
        log.warning(
            f"{len(repeats):,} duplicate demonstration(s) count twice. First: {repeats[0]}."
        )
