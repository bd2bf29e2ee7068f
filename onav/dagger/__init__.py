"""`onav dagger`: one training run, which stops for rounds of collection and goes on with more data.

Its stages are train 0, collect 1, train 1, collect 2 and so on. Each is an ordinary job that
continues when it is run again, and what is left to do is read from the run's folder.
"""

from onav.dagger.command import run_dagger

__all__ = ["run_dagger"]
