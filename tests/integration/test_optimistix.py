import jax.numpy as jnp
import optax
import optimistix as optx
import pytest
from support import STOCHASTIC, assert_close, compilations, f32

import stable_state as ss


def bowl(y, _):
    return jnp.sum(jnp.array([1, 10], f32) * (y - 2) ** 2)


def minimise(tx, loss=bowl):
    solver = optx.OptaxMinimiser(tx, rtol=1e-5, atol=1e-5)
    return optx.minimise(loss, solver, jnp.zeros(2, f32), max_steps=2000, throw=False).value


def test_float32_lbfgs_in_64_bit_mode(x64):
    with pytest.raises((TypeError, ValueError)):
        minimise(optax.lbfgs())
    with compilations() as compiled:
        solution = minimise(ss.stabilize(optax.lbfgs()))
    assert solution.dtype == f32
    assert_close(solution, 2, atol=1e-4)
    with compilations() as again:
        minimise(ss.stabilize(optax.lbfgs()))
    assert (len(compiled) > 0, len(again)) == (True, 0)


@pytest.mark.parametrize("options", [None, {}, {"state_dtype": f32}, STOCHASTIC])
def test_a_new_array_learning_rate_compiles_nothing(options):
    def solve(rate):
        tx = optax.adam(rate)
        return minimise(tx if options is None else ss.stabilize(tx, **options))

    first, second = f32(0.1), f32(0.05)
    solve(first)
    with compilations() as compiled:
        solution = solve(second)
    assert not compiled
    assert_close(solution, 2, atol=0.01)
