from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mixtune_data.balance import balance, regroup
from mixtune_data.batch import Example, batch_digest
from mixtune_data.wire import from_bytes, to_bytes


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


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(2, 30)), max_size=30), st.integers(1, 300))
def test_regrouped_examples_fit_once_their_shared_beginnings_are_left_out(rows, size):
    def behind(prompt, own, number):
        ids = np.r_[np.full(50 * prompt, prompt), np.full(own, 10 + number)].astype(np.int32)
        return Example(str(prompt), ids, np.arange(len(ids)) == len(ids) - 1)

    examples = [behind(*row, number) for number, row in enumerate(rows)]
    groups = regroup([examples], size, shared_cost=0)
    assert sorted(id(e) for group in groups for e in group) == sorted(map(id, examples))
    for group in groups:
        distinct = {tuple(e.input_ids[: end + 1]) for e in group for end in range(e.tokens)}
        assert len(group) == 1 or len(distinct) <= size


def test_a_shared_beginning_takes_little_room_and_parts_keep_their_order():
    long, short = [example(1000 + n) for n in range(8)], [example(5)]
    assert regroup([long, short], 2000, shared_cost=0.1) == [long + short]
    assert regroup([long, short], 2004, shared_cost=1) == [long[:2], *([one] for one in long[2:-1]), long[-1:] + short]


def test_a_rank_without_examples_gets_a_filler():
    only = example(5)
    assert balance([only], 2, 100) == [[[only]], [[]]]


@given(st.lists(st.lists(st.integers(2, 30), max_size=4), max_size=4))
def test_a_ranks_part_arrives_as_it_was_sent(lengths):
    def contents(micro_batches):
        return [[(e.source, e.origin, batch_digest([e])) for e in micro] for micro in micro_batches]

    def labelled(n):
        return replace(example(n, n // 2), source=f"s{n}", origin=f"f:{n}", branches=(1,) * (n % 2), good=n % 3 > 0)

    sent = [list(map(labelled, one)) for one in lengths]
    assert contents(from_bytes(to_bytes(sent))) == contents(sent)


def test_the_digest_sees_ids_masks_and_order():
    batches = [[example(3), example(4)], [example(4), example(3)], [example(3, trained=2), example(4)], [example(7)]]
    assert len({batch_digest(batch) for batch in batches}) == 4
