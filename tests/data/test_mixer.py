import itertools
import json
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from mixtune_data.mix.mixer import WHOLE, Mixer

NAMES = "abcde"
lengths = st.lists(st.lists(st.integers(1, 2000), min_size=1, max_size=8), min_size=2, max_size=5)
weights = st.lists(st.integers(1, 1000), min_size=5, max_size=5)
weights_with_zeros = st.lists(st.sampled_from([0, 0, 1, 7, 100]), min_size=5, max_size=5).filter(lambda w: w[0] or w[1])


class Simulation:
    """Keeps its own exact books beside the mixer's."""

    def __init__(self, lengths):
        self.lengths = dict(zip(NAMES, lengths, strict=False))
        self.longest = max(map(max, lengths))
        self.mixer = Mixer(dict.fromkeys(self.lengths, 0))
        self.taken = dict.fromkeys(self.lengths, 0)
        self.behind = dict.fromkeys(self.lengths, Fraction(0))
        self.order = []

    def size(self, name):
        return self.lengths[name][self.taken[name] % len(self.lengths[name])]

    def run(self, weights, examples):
        """Yields the largest drift after each example."""
        weights = dict(zip(self.lengths, weights, strict=False))
        self.mixer.set_weights(weights)
        for _ in range(examples):
            chosen = self.mixer.choose(self.size)
            size = self.size(chosen)
            self.mixer.deliver(chosen, size)
            self.taken[chosen] += 1
            self.order.append(chosen)
            for name, weight in weights.items():
                self.behind[name] += Fraction(weight * size, sum(weights.values())) - size * (name == chosen)
            yield max(map(abs, self.behind.values()))


@settings(max_examples=50)
@given(lengths, weights)
def test_every_source_stays_within_one_longest_example_of_its_share(lengths, weights):
    simulation = Simulation(lengths)
    assert max(simulation.run(weights, 120)) <= simulation.longest


@settings(max_examples=50)
@given(lengths, st.lists(st.tuples(weights, st.integers(1, 25)), min_size=2, max_size=8))
def test_it_stays_within_two_when_weights_change(lengths, phases):
    simulation = Simulation(lengths)
    assert max(drift for phase in phases for drift in simulation.run(*phase)) <= 2 * simulation.longest


@settings(max_examples=50)
@given(lengths, st.lists(st.tuples(weights_with_zeros, st.integers(1, 25)), min_size=2, max_size=6))
def test_a_source_with_weight_0_gives_nothing_and_hands_its_credit_on(lengths, phases):
    simulation = Simulation(lengths)
    for weights, examples in phases:
        list(simulation.run(weights, examples))
        assert all(weights[NAMES.index(name)] for name in simulation.order[-examples:])
        assert sum(simulation.mixer.credits.values()) == 0
        assert max(map(abs, simulation.mixer.credits.values())) <= 2 * simulation.longest * WHOLE


@settings(max_examples=50)
@given(lengths, st.lists(st.tuples(weights_with_zeros, st.integers(1, 15)), min_size=1, max_size=4))
def test_saving_and_restoring_changes_nothing(lengths, phases):
    straight, restored = Simulation(lengths), Simulation(lengths)
    for weights, examples in phases:
        list(straight.run(weights, examples))
        for _ in range(examples):
            restored.mixer = Mixer(json.loads(json.dumps(restored.mixer.credits)))
            list(restored.run(weights, 1))
    assert restored.order == straight.order


def test_a_small_share_stays_small_when_the_weights_change_every_few_examples():
    simulation = Simulation([[100], [500]])
    for weights in itertools.islice(itertools.cycle([[9799, 201], [9801, 199]]), 500):
        list(simulation.run(weights, 5))
    share = 500 * simulation.taken["b"] / (100 * simulation.taken["a"] + 500 * simulation.taken["b"])
    assert abs(share - 0.02) < 0.002
