"""Which leaves are narrowed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import EIGHT_BIT, STOCHASTIC, assert_close, bf16, f32, through

import stable_state as ss

narrow = pytest.mark.parametrize("options", [STOCHASTIC, EIGHT_BIT], ids=["bf16", "8bit"])


def custom(init):
    return optax.GradientTransformation(init, lambda g, s, p=None: (g, s))


def narrowed(state):
    """The paths of the leaves that are stored in anything but their decoded form."""
    stored = dict(jax.tree.leaves_with_path(state.inner))
    plain = jax.tree.leaves_with_path(ss.plain_state(state))
    return [
        jax.tree_util.keystr(k) for k, x in plain if getattr(stored.get(k), "dtype", 0) != x.dtype
    ]


@narrow
@pytest.mark.parametrize("shape", [(8, 8), (8, 5), (1, 1)])
def test_only_elementwise_leaves_of_an_unknown_optimizer(options, shape):
    def init(params):
        w = params["w"]
        return {
            "moment": jnp.zeros(w.shape),
            "left": jnp.eye(w.shape[0]),
            "right": optax.ema(0.9).init(jnp.eye(w.shape[1])),
            "rows": jnp.zeros(w.shape[0]),
            "fixed": jnp.zeros(shape),
            "copy": w * 2,
        }

    state = ss.stabilize(custom(init), **options).init(
        {"w": jnp.ones(shape), "b": jnp.ones(shape[0])}
    )
    assert narrowed(state) == ["['moment']"]


@narrow
def test_a_gram_matrix_stays_positive(options):
    gram = optax.GradientTransformation(
        lambda w: 1e-6 * jnp.eye(len(w)), lambda g, s, p=None: (g, 0.999 * s + 0.001 * g @ g.T)
    )
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.normal(size=(32, 32)))[0] * np.logspace(0, -2, 32)
    grads = jnp.asarray(mixing @ rng.normal(size=(300, 32, 32)), f32)
    state = through(ss.stabilize(gram, **options), grads[0], grads)[0]
    assert_close(ss.plain_state(state), through(gram, grads[0], grads)[0], atol=1e-7)


@pytest.mark.slow
@narrow
@pytest.mark.parametrize(
    "tx",
    [
        optax.rmsprop(1e-3, centered=True),
        optax.rmsprop(1e-3, centered=True, bias_correction=True),
        optax.MultiSteps(optax.sgd(1.0), 256),
        optax.apply_every(256),
    ],
)
def test_differences_and_sums_that_reset_are_float32s(options, tx):
    grads = 1 + 0.05 * jax.random.normal(jax.random.key(0), (256, 64))
    got, want = (through(each, grads[0], grads)[1] for each in (ss.stabilize(tx, **options), tx))
    assert_close(got, want, rtol=1e-3)


@pytest.mark.slow
@narrow
@pytest.mark.parametrize(
    ("store", "left"),
    [
        ({"nu": f32}, [".mu['a']", ".mu['b']"]),
        ({"a": f32}, [".mu['b']", ".nu['b']"]),
        ({"mu": f32, "b": f32}, [".nu['a']"]),
        (lambda path, leaf: f32 if leaf.size < 4 or path[0].name == "nu" else None, [".mu['b']"]),
    ],
)
def test_store_keeps_leaves_wide(options, store, left):
    tx, params = (
        ss.stabilize(optax.scale_by_adam(), store=store, **options),
        {"a": jnp.ones(2), "b": jnp.ones(8)},
    )
    assert narrowed(tx.update(params, tx.init(params), params)[1]) == left
    assert optax.tree_utils.tree_map_params(tx, lambda x: x, tx.init(params)).count == 0


@narrow
def test_an_init_that_needs_its_sizes_to_divide(options):
    init = lambda w: {
        "moment": jnp.zeros_like(w),
        "groups": jnp.zeros_like(w).reshape(-1, 8).sum(1),
    }
    assert narrowed(ss.stabilize(custom(init), **options).init(jnp.ones(16))) == ["['moment']"]


@pytest.mark.slow
@narrow
@pytest.mark.parametrize(
    "start", [lambda w: jnp.zeros_like(w) + np.zeros(3), lambda w: w * 0 + float(w[0])]
)
def test_an_init_that_cannot_be_probed_says_what_stays_wide(options, start):
    tx = optax.chain(optax.trace(0.9), custom(lambda w: {"own": start(w)}))
    with pytest.warns(ss.PrecisionWarning, match=r"state\[1\]\['own'\] will stay in float32"):
        assert narrowed(ss.stabilize(tx, **options).init(jnp.ones(3))) == ["[0].trace"]
    quiet = ss.stabilize(tx, store={"own": f32}, **options)
    w = jnp.ones(3)
    assert narrowed(quiet.update(w, quiet.init(w), w)[1]) == ["[0].trace"]


def test_8bit_keeps_a_history_in_bfloat16():
    assert (
        ss.stabilize(optax.lbfgs(), **EIGHT_BIT)
        .init(jnp.ones(64))
        .inner[0]
        .diff_params_memory.dtype
        == bf16
    )
