"""An import as a job, with a piece and a shard for each few episodes."""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from onav.formats.inputs import Inputs
from onav.formats.manifest import complete_dataset, shard_name
from onav.formats.shards import open_shard
from onav.ingest.account import ACCOUNT_FILE
from onav.ingest.dataset_job import DatasetJob
from onav.ingest.importing.account import Imported, Outcome, draw_up, examples_of
from onav.ingest.importing.conversion import Conversion
from onav.ingest.importing.faults import unusable_if_failing
from onav.ingest.importing.layout import nothing_to_import
from onav.ingest.importing.source import Listed, Source, Unusable
from onav.jobs.ledger import Ledger
from onav.jobs.outputs import WORK_FOLDER, Output
from onav.sim.jobs.runtime import Runtime
from onav.sim.jobs.units import Divisible, share_of
from onav.sim.jobs.workers import run_units
from onav.support.errors import OnavError, log
from onav.support.files import write_json
from onav.support.parallel import prefetched
from onav.support.progress import waiting_for

_READERS = 4


@dataclass(frozen=True, kw_only=True)
class Episodes(Divisible):
    """Some episodes of the source. Its `positions` are places among these."""

    episodes: list[Listed]


def pieces_of(source: Source, episodes: list[Listed]) -> list[Episodes]:
    pieces: list[Episodes] = []
    for start in range(0, len(episodes), source.episodes_per_shard):
        chosen = episodes[start : start + source.episodes_per_shard]
        piece = Episodes(
            name=f"{len(pieces):06d}",
            file=chosen[0].name,
            positions=tuple(range(len(chosen))),
            cost=sum(episode.cost for episode in chosen),
            episodes=chosen,
        )
        pieces.append(piece)
    return pieces


@dataclass
class ImportJob(DatasetJob[Episodes]):
    """Converts each piece's episodes into a shard."""

    label = "import"
    result_type = Imported

    conversion: Conversion
    inputs: Inputs
    made_by: dict[str, Any]
    out: Path

    def do(self, piece: Episodes) -> Imported:
        stamp = self._stamp_of(piece)
        outcomes = []
        with open_shard(self.out, piece.name) as shard:
            for position in sorted(piece.positions + piece.crashed):
                episode = piece.episodes[position]
                outcome = Outcome(episode.scene, episode.name)
                outcomes.append(outcome)
                if position in piece.crashed:
                    outcome.left_out = "crashes its reader"
                    outcome.problem = "a worker dies or hangs whenever it reads it"
                    continue
                for sample in self.conversion.samples(episode, outcome):
                    shard.add(sample)
        return Imported(shard.written, outcomes, stamp)

    def _stamp_of(self, piece: Episodes) -> str:
        digest = hashlib.sha256()
        for episode in piece.episodes:
            if episode.problem is None:
                with suppress(Unusable), unusable_if_failing():
                    for file in self.conversion.source.files(episode):
                        status = os.stat(file)
                        digest.update(b"%d %d," % (status.st_size, status.st_mtime_ns))
            digest.update(b";")
        return digest.hexdigest()[:16]

    def require_unchanged(self, output: Output, pieces: list[Episodes], runtime: Runtime) -> None:
        """Refuse a source that would no longer give the finished pieces of this part.

        Only those whose files have another size or time are read again, and compared.
        """
        files = {piece.name: self.files(piece) for piece in pieces}
        ledger = Ledger(output, files, Imported, self.final_files)

        def is_touched(piece: Episodes) -> bool:
            kept = ledger.kept_result(piece.name)
            return kept is not None and kept.stamp != self._stamp_of(piece)

        def compare(piece: Episodes, result: bytes) -> None:
            kept = ledger.kept_result(piece.name)
            assert kept is not None
            again = msgspec.json.decode(result, type=Imported)
            if again.shard != kept.shard:
                raise OnavError(
                    f"{output.folder} was made from other files: {self.conversion.source.place} "
                    f"changed, in {piece.file} or in one of the episodes after it. Choose another "
                    "--out, or delete it."
                )
            Path(scratch, shard_name(piece.name)).unlink(missing_ok=True)
            ledger.restate(piece.name, result)

        share = share_of(pieces, runtime.part)
        with waiting_for("a look at the files that were already imported"):
            answers = list(prefetched(is_touched, share, _READERS))
        touched = [piece for piece, answer in zip(share, answers, strict=True) if answer]
        if touched:
            log.info(
                f"The files of {len(touched):,} shard(s) have new times, so they are compared."
            )
            with tempfile.TemporaryDirectory(prefix="onav-") as scratch:
                run_units(replace(self, out=Path(scratch)), touched, runtime, compare)

    def complete(self, done: Iterable[Imported]) -> None:
        shards = []
        outcomes = []
        for imported in done:
            shards.append(imported.shard)
            outcomes += imported.outcomes
        if not any(shard.entries for shard in shards):
            # Nothing was kept, so the same folder can take another try with other options.
            for receipt in (self.out / WORK_FOLDER).glob("[0-9]*.json"):
                receipt.unlink()
            raise nothing_to_import(self.conversion.source, outcomes)
        examples = examples_of(outcomes)
        if examples:
            log.warning(f"Some episodes were left out. {ACCOUNT_FILE} lists each.{examples}")
        write_json(self.out / ACCOUNT_FILE, draw_up(outcomes))
        complete_dataset(self.out, self.inputs, {}, [], shards, self.made_by)
