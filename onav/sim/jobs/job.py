"""A job over episodes: its parts, its identity, and running the units that are not done."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from onav.jobs.ledger import Ledger
from onav.jobs.outputs import Output
from onav.sim.jobs.black_frames import lighting_sources
from onav.sim.jobs.navmesh_survey import refuse_if_off_navmesh
from onav.sim.jobs.runtime import Runtime, devices_of, open_simulator
from onav.sim.jobs.units import Job, P, Piece, SimulatorJob, Unit, scene_label, share_of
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
    with closing(open_simulator(runtime, protocol, (), devices_of(runtime, 0).render)) as simulator:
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

    Returns whether the folder is complete. See `Output.claim` for `settings` and `sources`.
    Raises EpisodesCrashed, after all else, if the share or the complete folder has any.
    """
    folder, (index, count) = output.folder, runtime.part
    pieces = {unit.name: job.files(unit) for unit in units}
    ledger: Ledger[Any] = Ledger(
        output, pieces, job.result_type, job.final_files, job.listed_digests
    )
    share = share_of(units, runtime.part)
    in_scenes = [unit for unit in units if isinstance(unit, Unit)]
    is_shipped = isinstance(job, SimulatorJob) and job.protocol.navmesh == "shipped"
    if is_shipped and any(unit.scene.objects for unit in in_scenes):
        log.warning("The shipped navmesh knows no inserted object, so agents walk through them.")

    if isinstance(job, SimulatorJob) and not any(map(ledger.is_begun, pieces)):
        refuse_if_off_navmesh(in_scenes, job.protocol, runtime)

    def crashes_in(some: list[P]) -> dict[str, list[str]]:
        results = ((unit.name, ledger.kept_result(unit.name)) for unit in some)
        crashes = {name: job.crashed(result) for name, result in results if result is not None}
        return {name: episodes for name, episodes in crashes.items() if episodes}

    def do(names: list[str]) -> None:
        undone = set(names)
        waiting = [unit for unit in share if unit.name in undone]
        total, left = (sum(len(unit.positions) for unit in each) for each in (share, waiting))
        with Progress(job.label, total, total - left) as progress:

            def keep(unit: Piece, result: bytes) -> None:
                ledger.keep(unit.name, result)
                progress.advance(len(unit.positions))

            run_units(job, waiting, runtime, keep)

    own, busy = (
        f"{index}-of-{count}",
        f"Another process is working on part {index}/{count} of {folder}.",
    )
    with ExitStack() as held:
        # Looking at another part's lock takes it for a moment, so parts start one at a time.
        with locked(folder / ".locks" / "starting"):
            held.enter_context(locked(folder / ".locks" / own, busy))
            others = _running_parts(folder, own, count)
        # A scene that stopped the job can be mended, and so can anything before the first unit.
        read = {scene_label(unit) for unit in in_scenes if ledger.is_begun(unit.name)}
        unread = set(map(scene_label, in_scenes)) - read
        if runtime.sim == "habitat" and isinstance(job, SimulatorJob):
            sources = {**sources, **lighting_sources(folder, job, in_scenes, unread)}
        output.claim(settings, sources, unread, starts_anew=output.is_blank and not others)
        if once_claimed:
            once_claimed()
        names = [unit.name for unit in share]
        again = crashes_in(share)
        is_complete = ledger.carry_out(do, lambda: complete(ledger.results()), names, again)
        crashes = crashes_in(units if is_complete else share)
    if crashes:
        raise _failure([episode for each in crashes.values() for episode in each], folder, count)
    if not is_complete:
        log.info(f"Part {index}/{count} is done; the last part completes {folder}.")
    return is_complete


def _failure(crashed: list[str], folder: Path, parts: int) -> EpisodesCrashed:
    rerun = "The same command" if parts == 1 else "Their part, or the command without --part,"
    return EpisodesCrashed(
        f"{len(crashed):,} episode(s) crashed the simulator, such as {crashed[0]}. The others are "
        f"kept in {folder}. {rerun} tries them again. If memory ran out, lower --workers."
    )


def _running_parts(folder: Path, own: str, count: int) -> bool:
    """Whether others run. Those of another partition are refused, since their shares overlap."""
    running = False
    for lock in (lock for lock in (folder / ".locks").glob("*-of-*") if lock.name != own):
        if is_locked(lock):
            if not lock.name.endswith(f"-of-{count}"):
                raise OnavError(f"Part {lock.name} of {folder} is still running. Wait for it.")
            running = True
    return running
