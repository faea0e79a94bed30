"""`memory` says what `fuse_backward` decided, and by which bytes."""

import re
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import stable_state as ss

CLIP = optax.clip_by_global_norm(1.0)
shaped = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32)
LAYERS = [shaped(250, 250)] * 8  # 2 MB
layer = jax.checkpoint(lambda x, w: jnp.tanh(x @ w))


def through(layers, x):
    if not isinstance(layers, list):
        return lax.scan(lambda x, w: (layer(x, w), None), x, layers)[0]
    for w in layers:
        x = layer(x, w)
    return x


def said(tx, params, tokens, loss=lambda layers, x: through(layers, x).sum()):
    @jax.jit
    @ss.fuse_backward
    def step(params, state, x):
        updates, state = tx.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    arguments = params, jax.eval_shape(tx.init, params), shaped(tokens, 250)
    step.trace(*arguments)  # So `memory` finds the trace in JAX's cache.
    memory = ss.memory(step, *arguments)
    (sentence,) = memory.fusing
    assert sentence in str(memory) and sentence in memory._repr_html_()
    return sentence


@pytest.mark.parametrize(
    ("tx", "params", "tokens", "words"),
    [
        (CLIP, LAYERS, 2, "rewrote this step, so that its 2.00 MB of gradients"),
        (CLIP, shaped(8, 250, 250), 2, "rewrote this step, so that its 2.00 MB of gradients"),
        (CLIP, LAYERS, 4096, "as it is. It would save about 0 B of its 2.00 MB"),
        (optax.sgd(0.1), LAYERS, 2, "as it is. No update needs a value from all layers"),
        (optax.adam(0.1), shaped(2, 250, 250), 2, "hold 750.00 kB .* to save 500.00 kB"),
    ],
)
def test_each_outcome(tx, params, tokens, words):
    assert re.search(words, said(tx, params, tokens))


def test_a_step_that_was_warned_about():
    with pytest.warns(UserWarning, match="takes them all at once"):
        assert "2.00 MB of gradients have to be held whole" in said(optax.flatten(CLIP), LAYERS, 2)


def test_a_step_that_is_not_fused_says_nothing():
    assert ss.memory(jnp.negative, shaped(2)).fusing == ()


def test_a_saving_of_less_than_a_tenth_is_not_worth_a_second_pass():
    assert re.search(r"as it is. It would save about 1?\d\d.\d+ kB", said(CLIP, LAYERS, 185))


def test_nor_is_one_where_most_gradients_are_held_anyway():
    """The side effect keeps the head's gradient, which is most of them, out of a second pass."""
    noted = jax.custom_vjp(lambda x: x)
    noted.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(lambda: None) or g,))
    loss = lambda params, x: (noted(through(params[0], x)) @ params[1]).sum()
    with warnings.catch_warnings(action="ignore"):
        assert "left this step as it is" in said(CLIP, (LAYERS, shaped(250, 2500)), 2, loss)
