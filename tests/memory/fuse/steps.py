"""Training steps, and the comparison of a fused one with the step itself."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from models import X
from support import assert_close, operations, types

import stable_state as ss
from stable_state._memory.fuse.decision import decisions_in

ADAM = optax.adamw(1e-2, eps=1e-4)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), ADAM)
OPTIMIZERS = {
    "adamw": ADAM,
    "clipped": CLIPPED,
    "momentum": optax.sgd(1e-3, 0.9),
    "noisy": optax.chain(optax.add_noise(1e-3, 0.5, 0), optax.sgd(1e-3)),
    "optimistic": optax.optimistic_gradient_descent(1e-3),
    "lamb": optax.lamb(1e-2, eps=1e-4),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=4),
    "novograd": optax.novograd(1e-2),
    "prodigy": optax.contrib.prodigy(),
    "skipping": optax.apply_if_finite(CLIPPED, 3),
    "accumulating": optax.MultiSteps(CLIPPED, 2),
    "schedule-free": optax.contrib.schedule_free_adamw(1e-2, warmup_steps=1, eps=1e-4),
}
if hasattr(optax.contrib, "MuonDimensionNumbers"):
    _numbers = lambda x: optax.contrib.MuonDimensionNumbers(1, 2) if x.ndim == 3 else None
    OPTIMIZERS["muon"] = optax.contrib.muon(
        1e-2, muon_weight_dimension_numbers=lambda p: jax.tree.map(_numbers, p)
    )


def norm(tree):
    return jnp.sqrt(sum(jnp.sum(x * x) for x in jax.tree.leaves(tree)))


def step_of(tx, loss):
    def step(params, state, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, {"loss": value, "norm": norm(grads)}

    return step


def run(step, tx, params, steps=3, x=X):
    step = jax.jit(step)
    state = tx.init(params)
    for _ in range(steps):
        params, state, logs = step(params, state, x)
    return params, state, logs


def assert_same_results(got, want, rtol=2e-3, atol=2e-5):
    assert types(got) == types(want)
    for a, b in zip(*(jax.tree.leaves(tree) for tree in (got, want)), strict=True):
        if not jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            assert_close(a, b, rtol, atol)


def check(model, tx, outcome="fused"):
    params, loss = model
    step = step_of(tx, loss)
    program = jax.make_jaxpr(ss.fuse_backward(step))(params, tx.init(params), X)
    assert [decision.outcome for decision in decisions_in(program.eqns)] == [outcome]
    got, want = (run(f, tx, params) for f in (ss.fuse_backward(step), step))
    assert_same_results(got, want)
    assert_same_steps(params, got[0], want[0])


def assert_same_steps(start, got, want):
    """Prodigy's first steps are so small that weights which never moved would be close too."""
    for old, a, b in zip(*(jax.tree.leaves(tree) for tree in (start, got, want)), strict=True):
        old, a, b = (np.asarray(x, np.float64) for x in (old, a, b))
        assert np.linalg.norm(a - b) < 0.1 * np.linalg.norm(b - old)


def alike(step, *args):
    got, want = (jax.jit(f)(*args) for f in (ss.fuse_backward(step), step))
    assert_same_results(got, want)
    return got, want


def passes(step, *args):
    """How many loops over the layers the step runs."""
    return operations(step, *args).count("scan")
