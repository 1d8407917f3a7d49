"""A rank's micro-batches as bytes. Pickling two arrays for each example would be most of the feeder's work."""

import pickle
from itertools import accumulate, islice, pairwise

import numpy as np

from mixtune_data.batch import Example


def to_bytes(micro_batches: list[list[Example]]) -> bytes:
    examples = [example for micro_batch in micro_batches for example in micro_batch]
    ids = np.concatenate([np.empty(0, np.int32), *[one.input_ids for one in examples]], dtype=np.int32)
    masks = np.concatenate([np.empty(0, np.bool_), *[one.loss_mask for one in examples]])
    labels = [(one.source, one.origin, one.branches, one.good) for one in examples]
    sizes = list(map(len, micro_batches)), [one.tokens for one in examples]
    return pickle.dumps((*sizes, labels, bytearray(ids.data), bytearray(masks.data)), protocol=5)


def from_bytes(data: bytes) -> list[list[Example]]:
    counts, lengths, labels, raw_ids, raw_masks = pickle.loads(data)
    ids, masks = np.frombuffer(raw_ids, np.int32), np.frombuffer(raw_masks, np.bool_)
    spans = pairwise([0, *accumulate(lengths)])
    examples = (
        Example(source, ids[start:end], masks[start:end], origin, branches, good)
        for (source, origin, branches, good), (start, end) in zip(labels, spans, strict=True)
    )
    return [list(islice(examples, count)) for count in counts]
