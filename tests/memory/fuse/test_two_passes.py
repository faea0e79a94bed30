"""Two backward passes need not agree, as a GPU's atomic sums do not."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from steps import ADAM, CLIPPED, alike
from support import EIGHT_BIT, operations

import stable_state as ss

LAYERS, WIDTH = 4, 96
STACK = jax.random.normal(jax.random.key(0), (LAYERS, WIDTH, WIDTH)) / WIDTH
OPTIMIZERS = {
    "skipping": optax.apply_if_finite(ADAM, 5),
    "clipped": CLIPPED,
    "8bit": ss.stabilize(optax.apply_if_finite(CLIPPED, 5), **EIGHT_BIT),
}
every_arrangement = pytest.mark.parametrize("arrange", [list, jnp.asarray], ids=["list", "scan"])


def step_that_overflows(tx, overflows):
    """`overflows(n)` says whether the n-th gradient that is computed has an infinite element."""
    calls = itertools.count()

    def spoil(gradient):
        gradient = np.array(gradient)
        gradient[0, 0] = np.inf if overflows(next(calls)) else gradient[0, 0]
        return gradient

    read = jax.custom_vjp(lambda w: w)
    read.defvjp(lambda w: (w, None), lambda _, g: (jax.pure_callback(spoil, g, g),))
    layer = jax.checkpoint(lambda x, w: x + jnp.tanh(x @ read(w)))

    def loss(layers):
        x = jnp.ones((2, WIDTH))
        if isinstance(layers, list):
            for w in layers:
                x = layer(x, w)
        else:
            x, _ = lax.scan(lambda x, w: (layer(x, w), None), x, layers)
        return (x**2).mean()  # Under a sum, the top layer need not wait for the first pass.

    def step(layers):
        updates, state = tx.update(jax.grad(loss)(layers), tx.init(layers), layers)
        return optax.apply_updates(layers, updates), ss.plain_state(state)

    return step, calls


@every_arrangement
@pytest.mark.parametrize(
    "name", ["skipping", "clipped", pytest.param("8bit", marks=pytest.mark.slow)]
)
def test_a_step_that_was_judged_finite_stays_finite(name, arrange):
    step, calls = step_that_overflows(OPTIMIZERS[name], lambda n: n >= LAYERS)
    layers, state = jax.block_until_ready(jax.jit(ss.fuse_backward(step))(arrange(STACK)))
    assert next(calls) > LAYERS  # The second pass did overflow.
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((layers, state)))
    assert (jnp.asarray(layers) != STACK).mean() > 0.5


@every_arrangement
@pytest.mark.parametrize("name", ["skipping", "clipped"])
def test_a_step_that_overflows_in_both_passes_has_the_unfused_result(name, arrange):
    step, _ = step_that_overflows(OPTIMIZERS[name], lambda _: True)
    (layers, _), _ = alike(step, arrange(STACK))
    assert np.isnan(layers).any() == (name == "clipped")


@every_arrangement
def test_a_single_pass_checks_nothing(arrange):
    step, _ = step_that_overflows(ADAM, lambda _: False)
    assert "is_finite" not in operations(ss.fuse_backward(step), arrange(STACK))
