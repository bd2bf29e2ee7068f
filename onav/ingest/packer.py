"""A recipe's dataset in the making. `pack`, `encode`, `record` and DAgger write theirs with it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onav.encoders.devices import device_of
from onav.encoders.perception import Perception
from onav.formats.codecs import CompressedFrames
from onav.formats.inputs import Inputs
from onav.formats.manifest import complete_dataset
from onav.formats.migrate import FAILED_RULE_SOURCE
from onav.formats.shards import open_shard
from onav.ingest.account import ACCOUNT_FILE, Packed, PackingOutcome, draw_up, warn_about
from onav.ingest.encoding import Encoding, SampleBuilder, inference
from onav.ingest.rendering import Renderer, reads_instances
from onav.ingest.replay import Replayer
from onav.jobs.outputs import code_sources
from onav.policies.losses.chosen import build_losses, recorded_losses, stored_targets
from onav.sim.jobs.runtime import Devices
from onav.sim.jobs.units import Unit
from onav.sim.simulator import Simulator
from onav.spec.data_spec import DataSpec
from onav.spec.episode import Episode
from onav.spec.recipe import PackingRules, Recipe
from onav.support.errors import OnavError
from onav.support.files import write_json
from onav.support.json_files import read_json
from onav.tasks.episode_file import EpisodeFile

Shown = tuple[int, Episode, Mapping[str, CompressedFrames]]
"""An episode's position in its file, the episode, and any frames that are compressed already."""

WITHOUT_INSTANCES = (
    "set auxiliary.categories and auxiliary.segmentation to 0, and use no sensor that reads them."
)


class Packer:
    """Writes the shards of one dataset, and then its account, its index and its manifest.

    It is pickled to the workers, so it holds no model until each of them calls `prepare`.
    """

    def __init__(
        self,
        recipe: Recipe,
        rules: PackingRules,
        perception: Perception,
        inputs: Inputs,
        categories: Sequence[str],
        out: Path,
    ) -> None:
        self.rules = rules
        self.inputs = inputs
        self.out = out
        self._recipe = recipe
        self._categories = tuple(categories)
        self._own_losses, self._loss_code = recorded_losses(recipe)

        encoding = self._encoding_with(perception)
        self.needs = encoding.needs
        self.needs_of_losses = encoding.needs_of_losses
        self.needs_pose = any(loss.needs_pose for loss in encoding.losses.values())
        self.targets = stored_targets(encoding.losses)

    def _encoding_with(self, perception: Perception) -> Encoding:
        spec = DataSpec(self.inputs.protocol, self.inputs.streams, self._categories)
        suite = self.inputs.sensor_suite()
        return Encoding(perception, spec.streams, suite, build_losses(self._recipe, spec))

    def settings(self, origin: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings in job.json, which a rerun must match."""
        return self.made_by(origin) | {"inputs": self.inputs, "targets": self.targets}

    @property
    def sources(self) -> dict[str, str]:
        """Return the sources in job.json, which a rerun must match too."""
        code = code_sources(self.inputs.code() | self._loss_code)
        return code | {FAILED_RULE_SOURCE: self._recipe.packing.failed}

    def made_by(self, origin: Mapping[str, Any]) -> dict[str, Any]:
        """Return what the manifest says of how the dataset was made."""
        made_by = dict(origin)
        if self._own_losses:
            made_by["losses"] = self._own_losses
        return made_by

    def prepare(self, devices: Devices) -> None:
        """Load the encoders in a worker, from the weights that the dataset's folder holds."""
        perception = Perception.stored(self.inputs, self.out).to(device_of(devices.model))
        self.encoding = self._encoding_with(perception)

    def replay_unit(
        self,
        simulator: Simulator,
        unit: Unit,
        file: EpisodeFile,
        demonstrations: Iterable[Shown],
        inserts_objects: bool,
        is_scripted: Callable[[int], bool],
    ) -> Packed:
        """Replay, render and encode a unit's demonstrations into its shard. See `Replayer`."""
        if reads_instances(self.encoding.needs_beyond_encoders) and not simulator.has_semantics:
            raise OnavError(
                f"{unit.scene.file} has no semantic annotations. Install them, or "
                f"{WITHOUT_INSTANCES}"
            )
        replayer = Replayer(simulator, unit, file, self.rules, inserts_objects, is_scripted)
        renderer = Renderer(simulator, file, self.encoding, self._categories)

        with (
            inference(overlap=simulator.runs_elsewhere) as thread,
            open_shard(self.out, unit.name) as shard,
        ):
            for position, episode, frames in demonstrations:
                replayed = replayer.replay(position, episode)
                if replayed is None:
                    continue
                compressed = {name: each.only(replayed.kept) for name, each in frames.items()}
                builder = SampleBuilder(self.encoding, thread, compressed)
                for state in renderer.states(episode, replayed, compressed):
                    builder.add(state)
                shard.add(builder.finish(replayed.sample, replayed.blocked))
        return Packed(shard.written, replayer.outcomes)

    def complete(
        self,
        done: Iterable[Packed],
        origin: Mapping[str, Any],
        others: Iterable[PackingOutcome] = (),
    ) -> None:
        """Write the final files. `others` are the outcomes of demonstrations that no unit had."""
        shards = []
        outcomes = []
        for packed in done:
            shards.append(packed.shard)
            outcomes += packed.outcomes
        account = draw_up([*outcomes, *others])
        write_json(self.out / ACCOUNT_FILE, account)
        if not account["packed"]:
            warn_about(read_json(self.out / ACCOUNT_FILE, dict))
            raise OnavError(
                f"Every demonstration was left out: {account['left_out']}. The recipe's `packing` "
                "settings decide that. To pack failures too, set packing.failed to keep."
            )
        made_by = self.made_by(origin)
        if self._loss_code:
            made_by["code_of_losses"] = self._loss_code
        complete_dataset(
            self.out,
            self.inputs,
            self.targets,
            list(self._categories),
            shards,
            made_by,
        )
