"""What the jobs that write a dataset have in common."""

from onav.formats.manifest import listed_digests, shard_name
from onav.ingest.account import FINAL_FILES
from onav.sim.jobs.units import Job, P


class DatasetJob(Job[P]):
    """A job whose pieces each write the shard that has their name."""

    final_files = FINAL_FILES
    listed_digests = staticmethod(listed_digests)

    def files(self, unit: P) -> list[str]:
        return [shard_name(unit.name)]
