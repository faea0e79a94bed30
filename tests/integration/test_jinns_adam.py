"""Run against jinns 1.7.1 as well as the current release."""

import optax
import pytest
from ode import solve
from support import STOCHASTIC, assert_same_bits

import stable_state as ss


def test_adam_gives_the_bare_result_for_no_more_compiles():
    solve(optax.adam(0.02), 400)  # compiles what jinns needs once in a process
    _, bare_state, bare_compiles = solve(optax.adam(0.02), 400)
    error, state, compiles = solve(ss.stabilize(optax.adam(0.02)), 400)
    assert error < 0.01
    assert_same_bits(state, bare_state)
    assert compiles <= bare_compiles


@pytest.mark.parametrize("options", [STOCHASTIC, {"state_dtype": "float32"}])
def test_adam_with_a_state_dtype(options):
    assert solve(ss.stabilize(optax.adam(0.02), **options), 400)[0] < 0.01
