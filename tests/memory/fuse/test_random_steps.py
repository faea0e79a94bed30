"""Random steps give the same results fused as unfused, with their arguments donated."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from models import MODELS
from steps import OPTIMIZERS, assert_same_results, assert_same_steps, check, norm

import stable_state as ss

N = 4  # Every axis has this length.
each = lambda function: lambda tree: jax.tree.map(function, tree)
STAGES = {
    "normalized": lambda tree: each(lambda g: g / (norm(tree) + 1))(tree),
    "finite": lambda tree: lax.cond(norm(tree) < 1e9, each(jnp.sin), each(jnp.cos), tree),
    "untaken": lambda tree: lax.cond(norm(tree) < 0, each(jnp.sin), each(jnp.tanh), tree),
    "centred": each(lambda g: g - g.mean(0) / 2),
    "rows": each(lambda g: g / (1 + abs(g).max(-1, keepdims=True))),
    "transposed": each(lambda g: g + g.T / 2),
    "product": each(lambda g: g + g @ g / 8),
    "averaged": each(jax.vmap(lambda g: g + lax.pmean(g, "i"), axis_name="i")),
    "halves": each(lambda g: jnp.concatenate(jnp.split(g, 2, -1)[::-1], -1)),
    "numbered": each(lambda g: g * (1 + jnp.arange(g.size).reshape(g.shape) / g.size)),
    "sorted": each(lambda g: jnp.sort(g, 0)),
    "repeated": each(lambda g: lax.fori_loop(0, 2, lambda i, x: x + jnp.tanh(g) / 2, g)),
    "jitted": jax.jit(each(lambda g: 2 * g)),
}


@pytest.mark.filterwarnings("ignore:fuse_backward")
@settings(max_examples=12)
@given(st.lists(st.sampled_from(sorted(STAGES)), min_size=1, max_size=4), *[st.booleans()] * 2)
def test_random_updates(stages, is_scanned, remats):
    layer = lambda h, w: (h + jnp.tanh(h @ w), None)
    layer = jax.checkpoint(layer) if remats else layer

    def loss(layers):
        h = jnp.ones(N) / 2
        for stack in layers:
            h = lax.scan(layer, h, stack)[0] if is_scanned else layer(h, stack)[0]
        return (h**2).mean() / 8

    def step(layers, momentum):
        grads = updates = jax.grad(loss)(layers)
        for name in stages:
            updates = STAGES[name](updates)
        momentum = jax.tree.map(lambda m, u: m / 2 + u, momentum, updates)
        return jax.tree.map(lambda w, m: w - m / 64, layers, momentum), momentum, norm(grads)

    def arguments():
        shape = (2, N, N, N) if is_scanned else (8, N, N)
        return [list(x) for x in jax.random.normal(jax.random.key(0), (2, *shape)) / 4]

    got, want = (
        jax.jit(f, donate_argnums=(0, 1))(*arguments()) for f in (ss.fuse_backward(step), step)
    )
    assert_same_results(got, want)
    assert_same_steps(arguments()[0], got[0], want[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:fuse_backward")
@settings(max_examples=20)
@given(st.sampled_from(sorted(MODELS)), st.sampled_from(sorted(OPTIMIZERS)), st.booleans())
def test_random_models_and_optimizers(model, optimizer, is_wrapped):
    # Muon would take the layers for one side of its matrices. Prodigy's `vdot` flattens a
    # gradient, which interleaves the layers, so that gradient is held whole.
    if model == "axis 1" and optimizer in ("muon", "prodigy"):
        optimizer = "lamb"
    tx = OPTIMIZERS[optimizer]
    waits = optimizer in ("clipped", "skipping", "accumulating", "prodigy")
    outcome = "no_wait" if model.startswith("listed") and not waits else "fused"
    check(MODELS[model](), ss.stabilize(tx) if is_wrapped else tx, outcome)
