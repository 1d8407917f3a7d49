import pickle
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mixtune_data.balance import balance
from mixtune_data.batch import Example, RankBatch, batch_digest


def example(length, trained=1):
    return Example("s", np.arange(length, dtype=np.int32), np.arange(length) >= length - trained)


@given(st.lists(st.integers(2, 300), max_size=40), st.integers(1, 5), st.integers(1, 500))
def test_every_example_is_dealt_once_evenly_and_within_the_micro_batch_size(lengths, ranks, size):
    examples = [example(length) for length in lengths]
    hands = balance(examples, ranks, size)
    micro_batches = [micro for hand in hands for micro in hand]
    tokens = [sum(e.tokens for micro in hand for e in micro) for hand in hands]

    assert sorted(id(e) for micro in micro_batches for e in micro) == sorted(map(id, examples))
    assert [len(hand) for hand in hands] == [len(hands[0])] * ranks
    assert all(len(micro) < 2 or sum(e.tokens for e in micro) <= size for micro in micro_batches)
    assert max(tokens) - min(tokens) <= 1.2 * max(lengths, default=0)


def test_a_rank_without_examples_gets_a_filler():
    only = example(5)
    assert balance([only], 2, 100) == [[[only]], [[]]]


@given(st.lists(st.lists(st.integers(2, 30), max_size=4), max_size=4))
def test_a_ranks_part_arrives_as_it_was_sent(lengths):
    def contents(part):
        return [[(e.source, e.origin, batch_digest([e])) for e in micro] for micro in part.micro_batches]

    micro_batches = [[replace(example(n, n // 2), source=f"s{n}", origin=f"f:{n}") for n in one] for one in lengths]
    sent = RankBatch("info", micro_batches)
    arrived = pickle.loads(pickle.dumps(sent))
    assert (arrived.info, contents(arrived)) == (sent.info, contents(sent))


def test_the_digest_sees_ids_masks_and_order():
    batches = [[example(3), example(4)], [example(4), example(3)], [example(3, trained=2), example(4)], [example(7)]]
    assert len({batch_digest(batch) for batch in batches}) == 4
