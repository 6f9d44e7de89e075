"""A short, seeded run of every fuzz target. `python -m tests.fuzz` runs them for longer."""

from random import Random

import pytest

from tests.fuzz.driver import refusal, targets

TARGETS = targets()


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_input_is_read_or_refused_with_its_place(name, tmp_path):
    target, draw = TARGETS[name], Random(0)
    seeds = target.seeds(tmp_path)
    assert [refusal(target, seed, tmp_path) for seed in seeds] == [None] * len(seeds)
    inputs = (target.mutate(draw, draw.choice(seeds), target.tokens) for _ in range(target.executions))
    assert {refusal(target, data, tmp_path) is None for data in inputs} == {True, False}
