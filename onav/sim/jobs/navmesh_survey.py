"""Refusing a split that is largely off the navmesh, before any of it is played."""

from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from functools import lru_cache, partial
from itertools import groupby, islice

from onav.sim.jobs.runtime import Runtime, open_simulator, rendering_gpu
from onav.sim.jobs.units import Unit, episodes_in
from onav.sim.navmesh_check import (
    USUAL_SHARE,
    NavmeshCheck,
    Offsets,
    count_off_navmesh,
    likely_cause,
)
from onav.spec.protocol import Protocol
from onav.support.errors import OnavError
from onav.support.progress import waiting_for
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.task import task_of

_SAMPLED_UNITS = 8
"""Each may need a scene of its own, and a scan takes seconds to load."""


def refuse_if_off_navmesh(units: Sequence[Unit], protocol: Protocol, runtime: Runtime) -> None:
    """Measure an even sample of the units. If it raises doubt, the whole split decides."""
    count = min(_SAMPLED_UNITS, len(units))
    places = {(2 * turn + 1) * len(units) // (2 * count) for turn in range(count)}
    sample = [unit for place, unit in enumerate(units) if place in places]
    others = [unit for place, unit in enumerate(units) if place not in places]
    total = episodes_in(units)
    # One hopeless episode among a few is no sign of a wrong split.
    allowed = max(USUAL_SHARE * total, min(1, total - 1))
    with waiting_for("the episodes to be measured against the navmesh"):
        hopeless = list(_hopeless_in(sample, protocol, runtime))
        if len(hopeless) <= USUAL_SHARE / 2 * episodes_in(sample):
            return
        with closing(_hopeless_in(others, protocol, runtime)) as further:
            enough_to_refuse = int(allowed) + 1
            hopeless += islice(further, max(0, enough_to_refuse - len(hopeless)))
    off = count_off_navmesh(hopeless)
    if off and off.episodes > allowed:
        raise OnavError(
            f"At least {off.episodes:,} of the {total:,} episodes are too far off the navmesh to "
            f"be played: {off}. {likely_cause(off)}"
        )


def _hopeless_in(
    units: Sequence[Unit], protocol: Protocol, runtime: Runtime
) -> Generator[Offsets, None, None]:
    """Yield the offsets of each episode that no agent could do.

    A scene that cannot be loaded ends the survey. Playing it will name the fault, or get past it.
    """
    if not units:
        return
    open_file = lru_cache(maxsize=1)(partial(EpisodeFile, task=task_of(protocol)))
    simulator = open_simulator(runtime, protocol, (), rendering_gpu(runtime))
    with closing(simulator), suppress(OnavError):
        for scene, together in groupby(units, lambda unit: unit.scene):
            simulator.load(scene)
            check = NavmeshCheck(simulator)
            for unit in together:
                for episode in map(open_file(unit.file).episode, unit.positions):
                    offsets = check.offsets(episode)
                    if offsets and check.is_hopeless(episode, offsets):
                        yield offsets
