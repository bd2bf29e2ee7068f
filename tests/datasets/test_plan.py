from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from benchmarks.synthetic import log_normal_lengths
from onav.data.plan import Plan, micro_batches, rank_share, time_chunks

LENGTHS = st.lists(st.integers(1, 60), min_size=1, max_size=30)
WINDOWS = st.none() | st.integers(1, 40)


@given(LENGTHS, st.integers(1, 12), st.integers(0, 99), WINDOWS, st.integers(0, 3))
def test_an_epoch_shows_each_step_of_each_demonstration_once(lengths, batch, seed, window, epoch):
    plan = Plan(lengths, batch, seed, window)
    batches = [
        plan.global_batch(epoch * plan.steps_per_epoch + i) for i in range(plan.steps_per_epoch)
    ]
    shown = Counter(
        (w.demonstration, t) for each in batches for w in each for t in range(w.start, w.stop)
    )
    assert shown == Counter((d, t) for d, length in enumerate(lengths) for t in range(length))
    sizes = [len({w.demonstration for w in each}) for each in batches]
    assert sum(sizes) == len(lengths)  # So no demonstration is spread over two steps.
    assert set(sizes[:-1]) <= {batch}
    assert all(0 < w.steps <= (window or 60) for each in batches for w in each)


@given(LENGTHS, st.integers(1, 40), WINDOWS, st.integers(1, 9), st.integers(60, 300), st.booleans())
def test_ranks_and_micro_batches_only_partition_the_batch(
    lengths, batch, window, ranks, budget, recurrent
):
    everyone = Plan(lengths, batch, 0, window).global_batch(0)
    shares = [rank_share(everyone, rank, ranks) for rank in range(ranks)]
    groups = [group for share in shares for group in micro_batches(share, budget, recurrent)]
    assert sorted(w for group in groups for w in group) == sorted(everyone)
    loads = [sum(w.steps for w in share) for share in shares]
    assert max(loads) - min(loads) <= max(w.steps for w in everyone)
    for group in groups:
        steps = [w.steps for w in group]
        assert steps == sorted(steps, reverse=True)
        pieces = time_chunks(steps, budget) if recurrent else [(len(steps), 0, steps[0])]
        assert all(rows * (stop - start) <= budget for rows, start, stop in pieces)
        assert sum(
            min(n, stop) - start for rows, start, stop in pieces for n in steps[:rows]
        ) == sum(steps)


@given(LENGTHS, st.permutations(range(12)))
def test_a_batch_does_not_depend_on_which_were_asked_for_before(lengths, order):
    used = Plan(lengths, 4, 1, 7)
    assert all(
        used.global_batch(step) == Plan(lengths, 4, 1, 7).global_batch(step) for step in order
    )


def test_order_and_cuts_change_with_the_seed_and_the_epoch():
    batches = [
        Plan([50] * 20, 20, seed, 20).global_batch(epoch) for seed in (0, 1) for epoch in (0, 1)
    ]
    assert len({tuple(dict.fromkeys(w.demonstration for w in batch)) for batch in batches}) == 4
    assert len({frozenset(batch) for batch in batches}) == 4


def test_the_order_is_pinned_so_that_checkpoints_resume_in_later_releases():
    assert Plan([9] * 6, 2, 0, 5).global_batch(4) == [
        (4, 0, 1),
        (4, 1, 6),
        (4, 6, 9),
        (3, 0, 5),
        (3, 5, 9),
    ]


def test_70_000_demonstrations_on_256_ranks():
    lengths = log_normal_lengths(70_000)
    plan, seen = Plan(lengths, 2048, 0, 200), Counter()
    for step in range(plan.steps_per_epoch):
        everyone = plan.global_batch(step)
        for window in everyone:
            seen[window.demonstration] += window.steps
        if step in (0, plan.steps_per_epoch - 1):
            shares = [rank_share(everyone, rank, 256) for rank in range(256)]
            assert sorted(w for share in shares for w in share) == sorted(everyone)
            loads = [sum(w.steps for w in share) for share in shares]
            assert max(loads) < 1.05 * sum(loads) / 256
    assert [seen[d] for d in range(70_000)] == lengths
