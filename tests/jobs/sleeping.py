"""A job for the pool's tests. It lies apart, since importing a Job is slow."""

import time

from onav.sim.jobs.units import Job


class Sleeping(Job):
    def files(self, unit):
        return []

    def do(self, piece):
        if piece.name == "slow":
            time.sleep(600)
