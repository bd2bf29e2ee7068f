"""The one loop in which actors play episodes."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from onav.jobs.children import still_working
from onav.sim.actor import Actor, Decisions, Randomness
from onav.sim.environment import Environment
from onav.sim.forced_stop import StopWatch
from onav.sim.simulator import Simulator
from onav.spec.actions import Action, Decision
from onav.spec.episode import Episode
from onav.spec.episode_rules import ForcedStop
from onav.spec.sensors import Observation
from onav.support.fingerprints import stable_seed

Sensors = Collection[str] | Callable[[int], Collection[str]]
"""The frames to draw, or a function from an episode's index to the frames of its next step."""
Watcher = Callable[[int, Environment, Observation, Decision], None]
"""It is called after each step with the episode's index, and what was seen and decided before."""


def rollout(
    simulator: Simulator,
    actors: Sequence[Actor],
    episodes: Sequence[Episode],
    sensors: Sensors,
    seed: int,
    watch: Watcher,
    forced_stop: ForcedStop | None = None,
    attempts: Sequence[int] = (),
) -> Iterator[tuple[int, Environment]]:
    """Play `episodes`, and yield each with its index once it has ended and is measured.

    With several actors, the simulator steps one's episodes while the next one decides. Their
    turns are fixed, so timing never changes who plays what. Only an evaluation gives a
    `forced_stop`, since a recording would teach it. An episode that is listed several times is
    played alike each time, unless each listing has another number in `attempts`.
    """
    seeds = [stable_seed(seed, episode.identity) for episode in episodes]
    if attempts:
        seeds = [stable_seed(*pair) for pair in zip(seeds, attempts, strict=True)]
    by_objects = defaultdict(list)  # The scene holds one set of inserted objects at a time.
    for index, episode in enumerate(episodes):
        by_objects[episode.inserted_objects].append((index, episode))
    for objects, together in by_objects.items():
        simulator.insert(objects)
        loop = _Loop(simulator, deque(together), sensors, seeds, watch, forced_stop)
        yield from loop.play(actors)
    simulator.insert(())


@dataclass
class _Lanes:
    """An actor, and the episodes in its lanes."""

    actor: Actor
    first_slot: int
    playing: dict[int, tuple[int, Environment]] = field(default_factory=dict)
    observations: dict[int, Observation] = field(default_factory=dict)
    decisions: Decisions = field(default_factory=dict)
    stop_watches: dict[int, StopWatch] = field(default_factory=dict)
    simulating: Future[None] | None = None


@dataclass
class _Loop:
    simulator: Simulator
    waiting: deque[tuple[int, Episode]]
    sensors: Sensors
    seeds: Sequence[int]
    watch: Watcher
    forced_stop: ForcedStop | None
    ended: deque[tuple[int, Environment]] = field(default_factory=deque)

    def play(self, actors: Sequence[Actor]) -> Iterator[tuple[int, Environment]]:
        turns = deque(_Lanes(actor, number * actor.lanes) for number, actor in enumerate(actors))
        with ThreadPoolExecutor(1) as background:

            def start_simulating(lanes: _Lanes) -> None:
                if len(actors) > 1:
                    lanes.simulating = background.submit(self._simulate, lanes)
                else:
                    self._simulate(lanes)

            for lanes in turns:
                start_simulating(lanes)
            while turns:
                lanes = turns.popleft()
                if lanes.simulating is not None:
                    lanes.simulating.result()
                if lanes.playing:
                    lanes.decisions = lanes.actor.decide(lanes.observations)
                    start_simulating(lanes)
                    turns.append(lanes)
                while self.ended:
                    yield self.ended.popleft()

    def _simulate(self, lanes: _Lanes) -> None:
        self._carry_out_decisions(lanes)
        self._fill_free_lanes(lanes)
        waiting = {
            lane: seen for lane, seen in lanes.observations.items() if lane not in lanes.decisions
        }
        lanes.observations = {
            lane: waiting.get(lane)
            or environment.observe(self._frames_of(index), lanes.actor.suite)
            for lane, (index, environment) in lanes.playing.items()
        }
        still_working()

    def _carry_out_decisions(self, lanes: _Lanes) -> None:
        for lane, decision in lanes.decisions.items():
            index, environment = lanes.playing[lane]
            if decision is not None:
                taken = _take_step(environment, decision, lanes.stop_watches.get(lane))
                self.watch(index, environment, lanes.observations[lane], taken)
            if decision is None or environment.done:
                environment.distance()  # Measure it before its slot goes to the next episode.
                self.ended.append(lanes.playing.pop(lane))

    def _fill_free_lanes(self, lanes: _Lanes) -> None:
        for lane in range(lanes.actor.lanes):
            if self.waiting and lane not in lanes.playing:
                index, episode = self.waiting.popleft()
                environment = Environment(self.simulator, episode, lanes.first_slot + lane)
                lanes.playing[lane] = (index, environment)
                if self.forced_stop:
                    lanes.stop_watches[lane] = StopWatch(self.forced_stop, environment)
                lanes.actor.begin(lane, environment, Randomness(self.seeds[index]))

    def _frames_of(self, index: int) -> Collection[str]:
        if callable(self.sensors):
            return self.sensors(index)
        return self.sensors


def _take_step(
    environment: Environment, decision: Decision, stop_watch: StopWatch | None
) -> Decision:
    """Carry out a decision, or STOP if that is due, and return what was carried out."""
    if stop_watch and stop_watch.is_due() and decision.action != Action.STOP:
        decision = decision._replace(action=Action.STOP)
        environment.was_made_to_stop = True
    environment.step(decision.action)
    if stop_watch:
        stop_watch.note_step()
    return decision
