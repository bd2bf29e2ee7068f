"""The batch plan at cluster scale: python -m benchmarks.plan"""

import time

import numpy as np

from benchmarks.measure import hardware
from benchmarks.synthetic import log_normal_lengths
from onav.data.plan import Plan, micro_batches, rank_share

RANKS = 256

if __name__ == "__main__":
    print(hardware())
    lengths = log_normal_lengths(70_000)
    for batch_size, window in ((2048, 200), (2048, 500), (512, 200), (2048, None)):
        started = time.perf_counter()
        plan = Plan(lengths, batch_size, 0, window)
        for step in range(plan.steps_per_epoch):
            micro_batches(rank_share(plan.global_batch(step), 0, RANKS), 4096, recurrent=True)
        seconds = time.perf_counter() - started
        imbalances = []
        for everyone in map(plan.global_batch, range(8)):
            loads = [sum(w.steps for w in rank_share(everyone, r, RANKS)) for r in range(RANKS)]
            imbalances.append(max(loads) / np.mean(loads) - 1)
        print(
            f"70,000 demonstrations, {RANKS} ranks, batch {batch_size}, window {window}: "
            f"{seconds:.2f} s an epoch; the busiest rank is {np.mean(imbalances):.1%} over the mean"
        )
