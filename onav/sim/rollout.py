"""The one loop in which agents act."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from onav.jobs.children import still_working
from onav.sim.environment import Environment
from onav.sim.simulator import Simulator
from onav.spec.actions import Decision
from onav.spec.episode import Episode
from onav.spec.sensors import Observation, SensorSuite
from onav.support.fingerprints import stable_seed

Sensors = Collection[str] | Callable[[int], Collection[str]]
"""The frames to draw, or a function from an episode's index to those of its next step."""
Watcher = Callable[[int, Environment, Observation, Decision], None]
"""Called after each step with the episode's index, and what was seen and decided before it."""


class Actor(ABC):
    """Plays `lanes` episodes at once."""

    lanes = 1
    suite: SensorSuite | None = None
    """Any sensors whose readings it is given."""

    @abstractmethod
    def begin(self, lane: int, environment: Environment, seed: int) -> None: ...

    @abstractmethod
    def decide(self, observations: dict[int, Observation]) -> dict[int, Decision | None]:
        """A decision for each lane that has an observation. None ends its episode without STOP."""


@dataclass
class _Group:
    """An actor and the episodes in its lanes."""

    actor: Actor
    first_slot: int
    playing: dict[int, tuple[int, Environment]] = field(default_factory=dict)
    observations: dict[int, Observation] = field(default_factory=dict)
    decisions: dict[int, Decision | None] = field(default_factory=dict)
    simulating: Future[None] | None = None


def rollout(
    simulator: Simulator,
    actors: Sequence[Actor],
    episodes: Sequence[Episode],
    sensors: Sensors,
    seed: int,
    watch: Watcher,
) -> Iterator[tuple[int, Environment]]:
    """Play `episodes`, yielding each with its index as it ends. Its last distance is measured.

    With several actors, the simulator steps one's episodes while the next one decides. Their
    turns are fixed, so timing never changes who plays what.
    """
    by_objects = defaultdict(list)  # The scene holds one set of inserted objects at a time.
    for index, episode in enumerate(episodes):
        by_objects[episode.inserted_objects].append((index, episode))
    for objects, together in by_objects.items():
        simulator.insert(objects)
        yield from _play(simulator, actors, deque(together), sensors, seed, watch)
    simulator.insert(())


def _play(
    simulator: Simulator,
    actors: Sequence[Actor],
    waiting: deque[tuple[int, Episode]],
    sensors: Sensors,
    seed: int,
    watch: Watcher,
) -> Iterator[tuple[int, Environment]]:
    ended: deque[tuple[int, Environment]] = deque()

    def simulate(group: _Group) -> None:
        for lane, decision in group.decisions.items():
            index, environment = group.playing[lane]
            if decision is not None:
                environment.step(decision.action)
                watch(index, environment, group.observations[lane], decision)
            if decision is None or environment.done:
                environment.distance()  # Now, before its slot goes to the next episode.
                ended.append(group.playing.pop(lane))
        for lane in range(group.actor.lanes):
            if waiting and lane not in group.playing:
                index, episode = waiting.popleft()
                environment = Environment(simulator, episode, group.first_slot + lane)
                group.playing[lane] = (index, environment)
                group.actor.begin(lane, environment, stable_seed(seed, episode.identity))
        group.observations = {
            lane: env.observe(sensors(index) if callable(sensors) else sensors, group.actor.suite)
            for lane, (index, env) in group.playing.items()
        }
        still_working()

    groups = deque(_Group(actor, number * actor.lanes) for number, actor in enumerate(actors))
    with ThreadPoolExecutor(1) as background:

        def start_simulating(group: _Group) -> None:
            if len(actors) > 1:
                group.simulating = background.submit(simulate, group)
            else:
                simulate(group)

        for group in groups:
            start_simulating(group)
        while groups:
            group = groups.popleft()
            if group.simulating is not None:
                group.simulating.result()
            if group.playing:
                group.decisions = group.actor.decide(group.observations)
                start_simulating(group)
                groups.append(group)
            while ended:
                yield ended.popleft()
