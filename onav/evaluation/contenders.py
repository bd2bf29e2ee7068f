"""What evaluation asks of anything that `--policy` can name, and the scripted agents as such."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from onav.agents.interface import Actor
from onav.agents.script_actor import ScriptActor
from onav.agents.scripted import SCRIPTS
from onav.evaluation.results import PolicyRecord
from onav.support.fingerprints import fingerprint
from onav.task.protocol import SMALL_CAMERA_PROTOCOL, Protocol, load_protocol
from onav.task.sensors import Sensor


class Contender(ABC):
    """Pickled to the workers, which then call `prepare`."""

    record: PolicyRecord
    protocol: Protocol
    sensors: frozenset[Sensor]
    sources: Mapping[str, str] = {}
    """Digests of what decides its actions, beyond its record's fingerprint."""

    def prepare(self, gpu: int | None) -> None:  # noqa: B027
        """Load what is too large to pickle."""

    def acting(self) -> AbstractContextManager[None]:
        return nullcontext()

    @abstractmethod
    def actors(self, overlap: bool) -> list[Actor]:
        """With `overlap`, a second actor is welcome to decide while the first's episodes step."""


class Scripted(Contender):
    def __init__(self, name: str, protocol: str | Path | None) -> None:
        self._script, self.sensors = SCRIPTS[name], SCRIPTS[name].sensors
        self.protocol = load_protocol(protocol or SMALL_CAMERA_PROTOCOL)
        self.record = PolicyRecord(
            name=name, fingerprint=fingerprint(name), family=fingerprint(name)
        )

    def actors(self, overlap: bool) -> list[Actor]:
        return [ScriptActor(self._script)]
