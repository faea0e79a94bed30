import jax
import pytest
from catalogue import OPTIMIZERS, RATE, parameters, step_of
from support import assert_same_bits, distance_to_two, f32, operations, types

import stable_state as ss

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_same_program_and_bits_as_the_bare_optimizer(name):
    bare, params = OPTIMIZERS[name](RATE), parameters(f32)
    stable = ss.stabilize(bare)
    start = params, stable.init(params)
    assert_same_bits(start[1], bare.init(params))
    steps = [jax.jit(step_of(name, tx, distance_to_two, f32)) for tx in (stable, bare)]
    got = want = start
    for _ in range(4):
        got, want = steps[0](got), steps[1](want)
    assert_same_bits(got, want)
    assert types(got) == types(start)
    if types(want) == types(start):
        assert operations(steps[0], start) == operations(steps[1], start)
