from collections import Counter
from itertools import islice, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch.utils.data import DataLoader

from hf_dgsam import DomainGroupedBatchSampler as Sampler

SIZES = st.lists(st.integers(1, 30), min_size=1, max_size=6)


def domains_of(sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))


@given(SIZES, st.integers(1, 7), st.integers(1, 3), st.integers(1, 3), st.integers(0, 99), st.data())
def test_blocks_are_equal_and_rows_are_dealt_without_replacement(sizes, block, ranks, accumulation, seed, data):
    domains, k = domains_of(sizes), data.draw(st.integers(1, len(sizes)))
    options = {"domains_per_step": k, "seed": seed, "world_size": ranks, "gradient_accumulation_steps": accumulation}
    samplers, drawn = [Sampler(domains, block, rank=rank, **options) for rank in range(ranks)], [[] for _ in sizes]
    for epoch in range(3):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        for batches in zip(*samplers, strict=True):
            layout = domains[np.reshape(batches, (ranks, k, block))]
            assert (layout == layout[:1, :, :1]).all() and len(set(layout[0, :, 0])) == k
            for row in np.ravel(batches):
                drawn[domains[row]].append(row)
    for size, rows in zip(sizes, drawn, strict=True):
        cycles = [rows[start : start + size] for start in range(0, len(rows), size)]
        assert all(len(set(cycle)) == len(cycle) for cycle in cycles)


@given(SIZES, st.integers(0, 4), st.sampled_from([None, 3]))
def test_an_epoch_does_not_depend_on_what_was_drawn_before(sizes, epoch, intervals):
    options = {"domains_per_step": max(1, len(sizes) - 1), "intervals": intervals, "load_other_domains": True}
    fresh, used = (Sampler(domains_of(sizes), 3, **options) for _ in range(2))
    in_one_go = list(islice(used.batches_from(0), (epoch + 1) * len(used)))[-len(used) :]
    used.set_epoch(epoch + 2)
    list(used)
    for sampler in (fresh, used):
        sampler.set_epoch(epoch)
        assert list(sampler) == in_one_go


@pytest.mark.parametrize(("domains", "k"), [(3, 3), (4, 2)])
def test_the_domain_order_is_uniform(domains, k):
    orders = Counter(
        tuple(batch) for batch in islice(Sampler(range(domains), 1, domains_per_step=k).batches_from(0), 3000)
    )
    assert set(orders) == set(permutations(range(domains), k))
    assert chisquare(list(orders.values())).pvalue > 0.01


def test_rows_are_reshuffled_and_seeds_differ():
    first, second = islice(Sampler([0] * 20, 20).batches_from(0), 2)
    assert sorted(first) == sorted(second) and first != second
    assert first != next(iter(Sampler([0] * 20, 20, seed=1)))


def test_intervals_change_length_where_they_say():
    batches = Sampler([0, 1, 2], 1, intervals=[[0, 2], [5, 3]]).batches_from(0)
    assert [row for batch in islice(batches, 12) for row in batch] == [0, 0, 1, 1, 2, 0, 0, 0, 1, 1, 1, 2]


def test_loading_other_domains_changes_no_training_row():
    alone, with_others = (Sampler(domains_of([9, 9, 9]), 2, intervals=2, load_other_domains=on) for on in (False, True))
    assert list(alone) == [batch[:2] for batch in with_others]


def test_class_balance():
    labels = np.array([0] * 18 + [1] * 2 + [0] * 5 + [2] * 15)
    rows = np.ravel(list(Sampler([0] * 20 + [1] * 20, 4, labels=labels)))
    assert Counter(zip(rows // 20, labels[rows], strict=True)) == {(0, 0): 10, (0, 1): 10, (1, 0): 10, (1, 2): 10}


def test_with_a_plain_data_loader():
    names = ["b"] * 10 + ["a"] * 2
    batches = list(DataLoader(names, batch_sampler=Sampler(names, 3)))
    assert [Counter(batch) for batch in batches] == [{"a": 3, "b": 3}] * 2
