import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export
from optax import tree_utils as otu
from support import (
    EIGHT_BIT,
    LINE_SEARCH,
    STOCHASTIC,
    assert_close,
    assert_same_bits,
    bf16,
    distance_to_two,
    f16,
    f32,
    f64,
    iterate,
    training_step,
    types,
)

import stable_state as ss


def history(tx, dtype, steps=3000):
    """The mean of each array leaf after `steps` unit gradients, then as many of a tenth."""
    w = jnp.ones((128, 128), dtype)

    def phase(state, size):
        state = iterate(lambda s: tx.update(jnp.full(w.shape, size), s, w)[1], state, steps)
        return state, [x.astype(f32).mean() for x in jax.tree.leaves(state) if x.ndim >= 2]

    return np.array(jax.lax.scan(phase, tx.init(w), jnp.array([1, 0.1]))[1])


FAMILIES = {
    "adam": optax.adam(0.1),
    "amsgrad": optax.amsgrad(0.1),
    "adamax": optax.adamax(0.1),
    "yogi": optax.yogi(0.1),
    "lion": optax.lion(0.1),
    # These have no step counter.
    "rmsprop": optax.rmsprop(0.1, decay=0.999),
    "adagrad": optax.adagrad(0.1),
    "adadelta": optax.adadelta(0.1, rho=0.99),
    "momentum": optax.sgd(0.1, momentum=0.999),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_stochastic_state_tracks_float32(name):
    tx = FAMILIES[name]
    assert_close(history(ss.stabilize(tx, **STOCHASTIC), bf16), history(tx, f32), rtol=0.01)


@pytest.mark.slow
def test_nearest_stalls_and_float32_state_does_not():
    tx = optax.scale_by_adam()
    assert_close(history(ss.stabilize(tx, state_dtype=bf16, rounding="nearest"), bf16)[1], 0.25)
    assert_close(history(ss.stabilize(tx), bf16), history(tx, f32))
    assert_close(history(ss.stabilize(tx, state_dtype=bf16), f32), history(tx, f32), rtol=0.01)
    assert history(tx, f32)[1, 0] > 0.9


def test_wide_state_is_the_inner_tree():
    params = {"real": jnp.ones(2, bf16), "complex": jnp.ones(2, jnp.complex64)}
    wide = params | {"real": jnp.ones(2)}
    state = ss.stabilize(optax.adam(0.1), state_dtype=f32, weights="nearest").init(params)
    assert types(state) == types(optax.adam(0.1).init(wide))


def test_state_dtype_is_a_floor(x64):
    params = [jnp.ones(2, f64), jnp.ones(2, jnp.complex64), jnp.ones(2, f16)]
    dtypes = lambda d: [
        x.dtype for x in ss.stabilize(optax.trace(0.9), state_dtype=d).init(params).trace
    ]
    assert dtypes(f32) == [f64, jnp.complex64, f32]
    assert dtypes(f64) == [f64, jnp.complex128, f64]
    again = ss.stabilize(ss.stabilize(optax.trace(0.9)), state_dtype=f64)
    assert again.init(jnp.ones(2, f32)).trace.dtype == f64
    with pytest.warns(ss.PrecisionWarning, match="no narrow format for complex"):
        assert dtypes(bf16) == [bf16, jnp.complex64, bf16]


@pytest.mark.parametrize("options", [{"state_dtype": f32}, {"state_dtype": bf16}, STOCHASTIC])
@pytest.mark.parametrize("dtype", [bf16, f16])
def test_injected_hyperparameters_keep_full_precision(options, dtype):
    tx = ss.stabilize(
        optax.inject_hyperparams(optax.adam)(jnp.full(2, 0.25)), weights="nearest", **options
    )
    w = jnp.zeros(2, dtype)
    w, state = iterate(training_step(tx, distance_to_two), (w, tx.init(w)), 2)
    assert_close(w, 0.5, atol=0.01)
    assert_same_bits(otu.tree_get(state, "b2"), f32(0.999))
    assert otu.tree_get(state, "learning_rate").dtype == f32


def test_the_eps_error_gains_a_note():
    def update(*_):
        raise ValueError("eps=1e-08 is smaller than the smallest normal float16 number")

    # Older optax has no such check, so there the message above stands in for it.
    checks = tuple(map(int, optax.__version__.split(".")[:3])) >= (0, 2, 9)
    tx = ss.stabilize(
        optax.adam(0.1) if checks else optax.GradientTransformation(tuple, update),
        weights="nearest",
    )
    w = jnp.ones(2, f16)
    with pytest.raises(ValueError, match=r"state_dtype=jnp\.float32"):
        tx.update(w, tx.init(w), w)


@pytest.mark.parametrize("options", [{"state_dtype": bf16}, STOCHASTIC])
@pytest.mark.parametrize("tx", [optax.adam(0.1), optax.flatten(optax.adam(0.1))])
def test_adam_costs_four_bytes_a_parameter(tx, options):
    state = ss.stabilize(tx, **options).init({"params": jnp.ones((100, 10))})
    assert 4000 < sum(leaf.nbytes for leaf in jax.tree.leaves(state)) <= 4016


def test_the_update_is_computed_in_float32():
    bare, w = optax.adam(0.1), jnp.linspace(1, 2, 9)
    tx = ss.stabilize(bare, **STOCHASTIC)
    assert_same_bits(tx.update(w, tx.init(w), w)[0], bare.update(w, bare.init(w), w)[0])


@pytest.mark.slow
@pytest.mark.parametrize("options", [STOCHASTIC, EIGHT_BIT])
def test_eager_init_never_holds_float32_state(options):
    w, wide = jnp.ones((192, 320), bf16), []

    def init(params):
        state = optax.adam(0.1).init(params)
        wide.extend(x for x in jax.live_arrays() if x.shape == w.shape and x.dtype == f32)
        return state

    ss.stabilize(optax.GradientTransformation(init, optax.adam(0.1).update), **options).init(w)
    assert not wide


def test_weight_copies_stay_in_float32():
    w = jnp.ones(3, bf16)
    free = ss.stabilize(optax.contrib.schedule_free_adamw(0.1), **STOCHASTIC).init(w)
    assert (free.z.dtype, otu.tree_get(free, "nu").dtype) == (f32, bf16)
    lbfgs = ss.stabilize(optax.lbfgs(), state_dtype=bf16).init(w).inner[0]
    assert {lbfgs.params.dtype, lbfgs.updates.dtype, lbfgs.weights_memory.dtype} == {jnp.dtype(f32)}
    assert lbfgs.diff_params_memory.dtype == bf16


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"state_dtype": bf16}, STOCHASTIC])
@pytest.mark.parametrize("name", ["schedule_free", "lbfgs", "lookahead"])
def test_optimizers_with_weight_copies_track_float32(name, options):
    scales = jnp.linspace(1, 20, 16)
    loss = lambda w: jnp.sum(scales * (w - 100.3) ** 2)  # far from 0, where bf16 is coarse

    def trained(**options):
        w = jnp.full(16, 100.0)
        if name != "lookahead":
            inner = optax.lbfgs() if name == "lbfgs" else optax.contrib.schedule_free_sgd(1e-3)
            tx = ss.stabilize(inner, **options)
            step = training_step(tx, loss, keywords=LINE_SEARCH if name == "lbfgs" else ())
            return iterate(step, (w, tx.init(w)), 60)[0]
        tx = ss.stabilize(optax.lookahead(optax.sgd(1e-3, 0.5), 5, 0.5), **options)

        def step(carry):
            updates, state = tx.update(jax.grad(loss)(carry[0].fast), carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        params = optax.LookaheadParams.init_synced(w)
        return iterate(step, (params, tx.init(params)), 60)[0].slow

    assert_close(trained(**options), trained(), atol=0.003)


@pytest.mark.parametrize(
    ("tx", "dtype", "options"),
    [
        (optax.sgd(0.1), bf16, {}),
        (optax.adam(0.1, mu_dtype=bf16), f32, {}),
        (optax.sgd(0.1, 0.9, accumulator_dtype=bf16), bf16, {"weights": "nearest"}),
        (optax.adam(0.1), bf16, {"state_dtype": bf16, "weights": "nearest"}),
    ],
)
def test_no_warning_when_narrow_state_was_chosen_or_absent(tx, dtype, options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ss.stabilize(tx, **options).init(jnp.ones(2, dtype))
    assert not caught


def test_check_values():
    w, huge = {"w": jnp.ones(2, f16)}, {"w": jnp.full(2, 1e6, f32)}
    quiet = ss.stabilize(optax.trace(0.9), weights="nearest", updates_like=None)
    assert jnp.isinf(quiet.update(huge, quiet.init(w), w)[1].trace["w"]).all()
    loud = ss.stabilize(optax.trace(0.9), weights="nearest", updates_like=None, check_values=True)
    with pytest.raises(Exception, match=r"state\.trace\['w'\].*inf or NaN"):
        jax.block_until_ready(jax.jit(loud.update)(huge, loud.init(w), w))
    assert_close(loud.update(w, loud.init(w), w)[1].trace["w"], 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state_dtype": f16}, "flush moments to zero"),
        (STOCHASTIC | {"state_dtype": f16}, "flush moments to zero"),
        ({"state_dtype": jnp.int32}, "must be bfloat16"),
        ({"state_dtype": "wide"}, "must be bfloat16"),
        ({"state_dtype": f64}, "64-bit mode"),
        (STOCHASTIC | {"state_dtype": f32}, "needs state_dtype=jnp.bfloat16"),
        (STOCHASTIC | {"state_dtype": None}, "needs state_dtype=jnp.bfloat16"),
        ({"state_dtype": jnp.int8}, 'state_dtype="8bit".*convert_state'),
        ({"store": {"mu": jnp.int8}}, 'must be "8bit"'),
        ({"state_dtype": "8bit", "rounding": "nearest"}, "it would stall"),
        ({"weights": "kahan"}, "weights must be"),
        ({"weights": "stochastic", "updates_like": "grads"}, "conflicts with updates_like"),
        ({"weights": "compensated", "updates_like": None}, "conflicts with updates_like"),
        (STOCHASTIC | {"key": 0.5}, "one JAX random key"),
    ],
)
def test_senseless_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ss.stabilize(optax.adam(0.1), **options).init(jnp.ones(2))


@pytest.mark.parametrize("options", [{"state_dtype": f32}, {"state_dtype": bf16}, STOCHASTIC])
def test_exports_with_symbolic_shapes(options):
    tx = ss.stabilize(optax.adam(0.1), **options)

    @jax.jit
    def first_state(w):
        return jax.tree.leaves(tx.update(w, tx.init(w), w)[1])

    struct = jax.ShapeDtypeStruct(export.symbolic_shape("rows, columns"), f32)
    exported = export.export(first_state)([struct, struct])
    w = list(jax.random.normal(jax.random.key(0), (2, 5, 7)))
    assert_same_bits(exported.call(w), first_state(w))
