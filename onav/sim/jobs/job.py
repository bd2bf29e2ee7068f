"""A job over episodes: its parts, its identity, and running the units that are not done."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from onav.jobs.ledger import Ledger
from onav.jobs.outputs import Output
from onav.sim.jobs.lighting import lighting_sources
from onav.sim.jobs.navmesh_survey import refuse_if_off_navmesh
from onav.sim.jobs.runtime import Runtime, open_simulator, rendering_gpu
from onav.sim.jobs.units import (
    Job,
    P,
    SimulatorJob,
    Unit,
    episodes_in,
    scene_label,
    share_of,
)
from onav.sim.jobs.workers import run_units
from onav.sim.simulator import SimulatorCard
from onav.spec.protocol import Protocol
from onav.support.errors import OnavError, log
from onav.support.files import is_locked, locked
from onav.support.progress import Progress


class EpisodesCrashed(OnavError):
    """All the other work is done and kept, and the same call tries these episodes again."""


def identify_simulator(runtime: Runtime, protocol: Protocol) -> SimulatorCard:
    """Start the simulator once, so that a broken one is reported before any work."""
    with closing(open_simulator(runtime, protocol, (), rendering_gpu(runtime))) as simulator:
        card = simulator.card()
    if not card.tested:
        log.warning(
            f"habitat-sim {card.version} is untested with onav; 0.3.3 and 0.3.4 are tested."
        )
    if card.no_sliding_workaround:
        log.warning(
            "This habitat-sim pins the agent to walls when sliding is off, as 0.3.4 does. onav "
            "steps around that and records it, but use 0.3.3 for scores that you will publish."
        )
    return card


def run_job(
    output: Output,
    job: Job[P],
    units: list[P],
    runtime: Runtime,
    settings: Mapping[str, Any],
    sources: Mapping[str, str],
    complete: Callable[[Iterable[Any]], None],
    once_claimed: Callable[[], None] | None = None,
) -> bool:
    """Do this part's units, and if it is the last, call `complete` with every unit's result.

    Returns True if the folder is complete. See `Output.claim` for `settings` and `sources`.
    Raises EpisodesCrashed, after all else, if the share or the complete folder has any.
    """
    folder = output.folder
    files = {unit.name: job.files(unit) for unit in units}
    ledger: Ledger[Any] = Ledger(
        output, files, job.result_type, job.final_files, job.listed_digests
    )
    in_scenes: list[Unit] = [unit for unit in units if isinstance(unit, Unit)]
    if isinstance(job, SimulatorJob):
        _warn_of_shipped_navmesh(job.protocol, in_scenes)
        if not any(map(ledger.is_begun, files)):
            refuse_if_off_navmesh(in_scenes, job.protocol, runtime)

    with _holding_part(folder, *runtime.part) as is_alone:
        # A scene that stopped the job can be mended, and so can anything before the first unit.
        read = {scene_label(unit) for unit in in_scenes if ledger.is_begun(unit.name)}
        unread = set(map(scene_label, in_scenes)) - read
        if runtime.sim == "habitat" and isinstance(job, SimulatorJob):
            sources = {**sources, **lighting_sources(folder, job, in_scenes, unread)}
        output.claim(settings, sources, unread, starts_anew=output.is_blank and is_alone)
        if once_claimed:
            once_claimed()

        share = share_of(units, runtime.part)
        is_complete = ledger.carry_out(
            do=partial(_do_units, job, share, runtime, ledger),
            write_final_files=lambda: complete(ledger.results()),
            share=[unit.name for unit in share],
            again=_crashes(job, share, ledger),
        )
        crashes = _crashes(job, units if is_complete else share, ledger)

    index, count = runtime.part
    if crashes:
        raise _failure(crashes, folder, count)
    if not is_complete:
        log.info(f"Part {index}/{count} is done; the last part completes {folder}.")
    return is_complete


def _warn_of_shipped_navmesh(protocol: Protocol, units: list[Unit]) -> None:
    if protocol.navmesh == "shipped" and any(unit.scene.objects for unit in units):
        log.warning("The shipped navmesh knows no inserted object, so agents walk through them.")


@contextmanager
def _holding_part(folder: Path, index: int, count: int) -> Iterator[bool]:
    """Hold a part's lock, and yield True if no other part is running.

    Parts of another partition are refused, since their shares overlap with this one.
    """
    locks = folder / ".locks"
    own = locks / f"{index}-of-{count}"
    busy = f"Another process is working on part {index}/{count} of {folder}."
    with ExitStack() as held:
        # Looking at another part's lock takes it for a moment, so parts start one at a time.
        with locked(locks / "starting"):
            held.enter_context(locked(own, busy))
            others = [lock for lock in locks.glob("*-of-*") if lock != own and is_locked(lock)]
        for lock in others:
            if not lock.name.endswith(f"-of-{count}"):
                raise OnavError(f"Part {lock.name} of {folder} is still running. Wait for it.")
        yield not others


def _do_units(
    job: Job[P], share: list[P], runtime: Runtime, ledger: Ledger[Any], names: list[str]
) -> None:
    """Do the named units of a share, and keep each result."""
    undone = set(names)
    waiting = [unit for unit in share if unit.name in undone]
    total = episodes_in(share)
    with Progress(job.label, total, total - episodes_in(waiting)) as progress:

        def keep(unit: P, result: bytes) -> None:
            ledger.keep(unit.name, result)
            progress.advance(len(unit.positions))

        run_units(job, waiting, runtime, keep)


def _crashes(job: Job[P], units: list[P], ledger: Ledger[Any]) -> dict[str, list[str]]:
    """Return the episodes that crashed the simulator, by the name of their unit."""
    crashes = {}
    for unit in units:
        result = ledger.kept_result(unit.name)
        if result is not None and job.crashed(result):
            crashes[unit.name] = job.crashed(result)
    return crashes


def _failure(crashes: Mapping[str, list[str]], folder: Path, parts: int) -> EpisodesCrashed:
    crashed = [episode for episodes in crashes.values() for episode in episodes]
    rerun = "The same command"
    if parts > 1:
        rerun = "Their part, or the command without --part,"
    return EpisodesCrashed(
        f"{len(crashed):,} episode(s) crashed the simulator, such as {crashed[0]}. The others are "
        f"kept in {folder}. {rerun} tries them again. If memory ran out, lower --workers."
    )
