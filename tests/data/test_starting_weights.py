import pytest

from mixtune.errors import UserError
from mixtune.spec import parse_spec
from mixtune_data.batch import Counts
from mixtune_data.mix.schedule import phases

SIZES = {
    name: Counts(examples=1, tokens=size, loss_tokens=size) for name, size in {"a": 30, "b": 10, "web": 999}.items()
}


def job(*weights):
    sources = [{"name": name, "path": name, "weight": weight} for name, weight in zip(SIZES, weights, strict=True)]
    return parse_spec({"model": "a/b", "sources": [*sources[:2], {**sources[2], "replay": True}]})


@pytest.mark.parametrize(
    ("weights", "shares"),
    [
        ((None, None, None), (0.675, 0.225, 0.1)),
        ((None, None, 0.6), (0.3, 0.1, 0.6)),
        ((None, 0, 0.6), (0.4, 0, 0.6)),
        ((None, None, 0), (0.75, 0.25, 0)),
        ((1, 1, 2), (0.25, 0.25, 0.5)),
    ],
)
def test_sources_without_a_weight_divide_what_replay_leaves_by_their_sizes(weights, shares):
    assert tuple(phases(job(*weights), SIZES)[0].weights.values()) == pytest.approx(shares)


@pytest.mark.parametrize("weights", [(None, None, 1), (None, 0.2, 0.2), (0.2, 0.2, None)])
def test_other_gaps_in_the_weights_are_refused(weights):
    with pytest.raises(UserError, match="weight is missing"):
        job(*weights)
