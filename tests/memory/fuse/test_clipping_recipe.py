"""The manual's recipe for clipping each leaf by itself."""

import jax.numpy as jnp
import optax
import pytest
from models import LAYERS, X, listed, plain
from pages import run_page
from steps import ADAM, CLIPPED, check, step_of
from support import EIGHT_BIT, assert_close, operations

import stable_state as ss

SECTION = "Clipping that fuses in one pass"
clip_each_leaf = run_page("docs/recipes.md", SECTION, jnp=jnp, optax=optax)["clip_each_leaf"]


def repeated_products(model, tx):
    params, loss = model
    step, arguments = step_of(tx, loss), (params, tx.init(params), X)
    fused, usual = (operations(f, *arguments) for f in (ss.fuse_backward(step), step))
    return fused.count("dot_general") - usual.count("dot_general")


@pytest.mark.filterwarnings("error:fuse_backward")
@pytest.mark.parametrize("model", [listed, plain])
def test_the_backward_pass_runs_once(model):
    tx = optax.chain(clip_each_leaf(0.01, scanned=model is plain), ADAM)
    skipping = ss.stabilize(optax.apply_if_finite(CLIPPED, 3), **EIGHT_BIT)
    assert repeated_products(model(), ss.stabilize(tx, **EIGHT_BIT)) <= 0
    assert repeated_products(model(), skipping) > 0
    check(model(), tx, "fused" if model is plain else "no_wait")


def test_each_leaf_or_layer_is_clipped_by_itself():
    grads = {"large": jnp.full((LAYERS, 4), 3.0), "small": jnp.full((LAYERS, 4), 0.01)}
    for scanned, size in (False, 4 * LAYERS), (True, 4):
        clipped, _ = clip_each_leaf(2.0, scanned=scanned).update(grads, optax.EmptyState())
        assert_close(clipped["large"], 2 / size**0.5, rtol=1e-6)
        assert_close(clipped["small"], 0.01, rtol=1e-6)
