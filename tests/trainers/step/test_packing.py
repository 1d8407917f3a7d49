import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from mixtune_data.batch import Example
from mixtune_trainers.step.packing import pack_examples, pack_slice

CPU = torch.device("cpu")


@st.composite
def batches(draw):
    """Examples made of a few repeated phrases, so that many begin alike, contain each other or are equal."""
    phrases = st.sampled_from([[1] * 9, [1] * 4 + [2] * 5, [300] * 8, [3], [4, 5]])
    batch = []
    for parts in draw(st.lists(st.lists(phrases, min_size=1, max_size=4), min_size=1, max_size=6)):
        ids = np.concatenate(parts, dtype=np.int32)
        mask = draw(st.lists(st.booleans(), min_size=len(ids) - 1, max_size=len(ids) - 1))
        batch.append(Example("", ids, np.array([False, *mask])))
    return batch


def contexts(tokens, positions, segments):
    """For each row, the tokens that it attends to."""
    key_rows = torch.arange(len(tokens)) if segments.key_rows is None else segments.key_rows
    seen = []
    for queries, rows in zip(segments.queries, key_rows.split(segments.keys), strict=True):
        assert positions[rows].tolist() == list(range(len(rows)))
        assert rows[-queries:].tolist() == list(range(len(seen), len(seen) + queries))
        seen += [tokens[rows[: end + 1]].tolist() for end in range(len(rows) - queries, len(rows))]
    return seen


def predictions(seen, targets, first_row=0):
    columns = (targets.rows.tolist(), targets.labels.tolist())
    return [(seen[first_row + row], label) for row, label in zip(*columns, strict=True)]


def wanted(batch):
    return [(one.input_ids[:at].tolist(), one.input_ids[at]) for one in batch for at in np.flatnonzero(one.loss_mask)]


@given(batches(), st.booleans())
def test_each_target_is_predicted_from_exactly_the_tokens_before_it(batch, trim):
    pack = pack_examples(batch, CPU, trim=trim)
    seen = contexts(pack.input_ids[0], pack.position_ids[0], pack.segments)
    assert predictions(seen, pack.targets) == wanted(batch)


@given(batches(), st.integers(2, 4))
def test_slices_are_equally_long_and_hold_each_target_once(batch, size):
    packs = [pack_slice(batch, CPU, rank, size) for rank in range(size)]
    (share,) = {pack.input_ids.shape[1] for pack in packs}
    tokens, positions = torch.cat([p.input_ids[0] for p in packs]), torch.cat([p.position_ids[0] for p in packs])
    seen = contexts(tokens, positions, packs[0].segments)
    found = [one for rank, pack in enumerate(packs) for one in predictions(seen, pack.targets, rank * share)]
    assert found == wanted(batch)


def test_a_common_system_prompt_is_computed_once_even_between_other_examples():
    system, mask = list(range(100, 120)), np.arange(25) >= 22
    rows = [[*system, 1, 2, 3, 4, 5], list(range(25)), [*system, 6, 7, 8, 9, 10]]
    pack = pack_examples([Example("", np.array(row, np.int32), mask) for row in rows], CPU, trim=True)
    assert pack.input_ids.shape[1] == 20 + 4 + 4 + 24
