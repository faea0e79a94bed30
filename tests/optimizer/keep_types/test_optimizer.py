import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import tree_utils as otu
from support import (
    LINE_SEARCH,
    SOME_PROTECTED,
    assert_close,
    assert_same_bits,
    bf16,
    distance_to_two,
    f32,
    f64,
    i32,
    iterate,
    operations,
    run_counting,
    training_step,
    types,
)

import stable_state as ss

partition = getattr(optax, "partition", None) or optax.multi_transform


def custom(init, update):
    return optax.GradientTransformation(lambda _: init, lambda g, s, p=None: (g, update(s)))


def test_lbfgs_in_a_checkpointed_scan(x64):
    tx, w = ss.stabilize(optax.lbfgs()), jnp.zeros(3, f64)
    step = training_step(tx, distance_to_two, keywords=LINE_SEARCH)
    body = lambda carry, _: (step(carry), None)
    (w, _), _ = eqxi.scan(body, (w, tx.init(w)), None, length=5, kind="checkpointed")
    assert_close(w, 2, atol=1e-9)


def test_lbfgs_compiles_once_where_bare_compiles_twice():
    counts = []
    for tx in optax.lbfgs(), ss.stabilize(optax.lbfgs()):
        w = jnp.zeros(3)
        step = jax.jit(training_step(tx, distance_to_two, keywords=LINE_SEARCH))
        counts.append(run_counting(step, (w, tx.init(w)))[1])
    assert counts == [2, 1]


def test_wide_gradients_in_lax_scan():
    bare, w = optax.adam(0.25), jnp.zeros(2, bf16)
    train = lambda tx: iterate(training_step(tx, distance_to_two, f32), (w, tx.init(w)), 2)
    with pytest.raises(TypeError, match="carry"):
        train(bare)
    assert_close(train(ss.stabilize(bare))[0], 0.5, atol=0.01)


def test_unprotected_half_precision_without_drift_is_the_bare_program():
    bare, w = optax.adam(0.25), jnp.linspace(0, 1, 5).astype(bf16)
    stable = ss.stabilize(bare, weights="nearest")
    steps = [training_step(tx, distance_to_two) for tx in (stable, bare)]
    start = w, bare.init(w)
    assert operations(steps[0], start) == operations(steps[1], start)
    assert_same_bits(steps[0](start), steps[1](start))
    assert_same_bits(jax.jit(steps[0])(start), jax.jit(steps[1])(start))


@pytest.mark.parametrize(
    "compose",
    [
        lambda make: optax.chain(optax.clip(9.0), make(0.25)),
        lambda make: partition({"a": make(0.25)}, "a"),
        lambda make: optax.inject_hyperparams(make, hyperparam_dtype=f32)(0.25),
        lambda make: ss.stabilize(make(0.25)),
        lambda make: ss.stabilize(make(0.25), updates_like="grads"),
    ],
)
def test_goes_wherever_an_optimizer_goes(compose):
    tx, w = compose(lambda rate: ss.stabilize(optax.adam(rate))), jnp.zeros(2, bf16)
    w, _ = iterate(training_step(tx, distance_to_two, f32), (w, tx.init(w)), 2)
    assert_close(w, 0.5, atol=0.01)


def test_as_a_static_argument():
    tx, w = ss.stabilize(optax.sgd(0.5)), jnp.ones(2)
    update = jax.jit(lambda tx, w: tx.update(w, tx.init(w))[0], static_argnums=0)
    assert_close(update(tx, w), -0.5)


@pytest.mark.parametrize("options", [{}, {"state_dtype": bf16, "rounding": "stochastic", "key": 1}])
def test_multi_steps_keeps_its_methods(options):
    tx, w = ss.stabilize(optax.MultiSteps(optax.adam(0.25), 2), **options), jnp.zeros(2, bf16)
    step = jax.jit(training_step(tx.gradient_transformation(), distance_to_two, f32))
    start = w, tx.init(w)
    first = step(start)
    second = step(first)
    assert [bool(tx.has_updated(carry[1])) for carry in (first, second)] == [False, True]
    assert types(second) == types(start)
    assert_close(second[0], 0.25, atol=0.01)


def test_init_is_the_inner_tree_made_strong():
    state = ss.stabilize(custom({"a": 0.0, "b": jnp.asarray(1), "c": "tag"}, dict)).init(1.0)
    assert state.pop("c") == "tag"
    assert types(state) == types({"a": f32(0), "b": i32(0)})


def test_tree_utils():
    tx, w = ss.stabilize(optax.inject_hyperparams(optax.adam)(0.5)), {"w": jnp.ones(2)}
    state = otu.tree_set(tx.init(w), learning_rate=0.25)
    updates, state = tx.update(w, state, w)
    assert_close(updates["w"], -0.25, rtol=1e-4)
    assert_close(otu.tree_get(state, "learning_rate"), 0.25)
    adam = ss.stabilize(optax.adam(0.5), state_dtype=bf16)
    assert_close(otu.tree_map_params(adam, lambda x: x + 3, adam.init(w)).inner[0].nu["w"], 3)


@pytest.mark.slow
def test_value_and_grad_from_state():
    tx, w = ss.stabilize(optax.lbfgs()), jnp.zeros(2)
    w, state = jax.jit(training_step(tx, distance_to_two, keywords=LINE_SEARCH))((w, tx.init(w)))
    value, _ = optax.value_and_grad_from_state(distance_to_two)(w, state=state)
    assert_close(value, distance_to_two(w), atol=1e-6)


@pytest.mark.parametrize(
    ("like", "pass_params", "want"),
    [
        ("params", True, bf16),
        ("params", False, f32),
        ("grads", True, jnp.float16),
        (None, True, f32),
    ],
)
@pytest.mark.parametrize("options", [{}, {"state_dtype": f32}])
def test_dtype_of_updates(like, pass_params, want, options):
    tx = ss.stabilize(optax.scale(f32(2)), updates_like=like, weights="nearest", **options)
    w = jnp.ones(2, bf16)
    updates, _ = tx.update(jnp.ones(2, jnp.float16), tx.init(w), w if pass_params else None)
    assert updates.dtype == want
    assert_close(updates, 2)


@pytest.mark.parametrize(("like", "want"), [("params", bf16), ("grads", jnp.float16)])
def test_lookahead(like, want):
    tx = ss.stabilize(optax.lookahead(optax.sgd(f32(0.5), 0.9), 2, 0.5), updates_like=like)
    params = optax.LookaheadParams.init_synced({"w": jnp.ones(2, bf16)})
    updates, state = tx.update({"w": jnp.ones(2, jnp.float16)}, tx.init(params), params)
    assert updates.fast["w"].dtype == updates.slow["w"].dtype == want
    assert_close(updates.fast["w"], -0.5)
    assert types(state) == types(tx.init(params))


@pytest.mark.slow
@pytest.mark.parametrize("filtered", [True, False])
def test_equinox_model(filtered):
    mlp = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0), dtype=bf16)
    model = mlp, eqx.nn.Dropout(0.5)
    grads = jax.tree.map(lambda x: jnp.ones(x.shape), eqx.filter(model, eqx.is_array))
    tx = ss.stabilize(optax.adamw(0.25, weight_decay=0.0))
    params = eqx.filter(model, eqx.is_array)
    updates, _ = tx.update(grads, tx.init(params), params if filtered else model)
    new, dropout = eqx.apply_updates(model, updates)
    assert new.layers[0].weight.dtype == bf16
    assert dropout == model[1]
    assert_close(new.layers[0].weight, mlp.layers[0].weight.astype(f32) - 0.25, atol=0.01)


def test_extra_arguments_are_forwarded_or_rejected():
    seen = {}
    spy = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, s, p=None, **extra: seen.update(extra) or (g, s)
    )
    batch, model = jnp.ones(7, bf16), eqx.nn.Identity()
    ss.stabilize(spy, state_dtype=f32).update(jnp.ones(2), (), batch=batch, model=model, n=10**30)
    assert seen["batch"] is batch
    assert seen["model"] is model
    assert seen["n"] == 10**30
    plain = ss.stabilize(optax.scale(2.0))
    for dtype in f32, bf16:
        with pytest.raises(TypeError, match="vaule"):
            plain.update(jnp.ones(2, dtype), plain.init(0.0), vaule=1.0)
    chained = optax.chain(plain)  # drops keywords, as it does for the bare one
    assert_close(chained.update(jnp.ones(2), chained.init(0.0), value=1.0)[0], 2)


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["float0", "None"])
@pytest.mark.parametrize("make", [optax.adamw, optax.lamb, optax.contrib.schedule_free_adamw])
def test_integers_and_booleans_are_left_unchanged(gradient, make):
    params = {"w": jnp.ones(2), "n": jnp.array([3, 2**30 + 1]), "flag": jnp.array([True, False])}
    loss = lambda p: distance_to_two(p["w"])
    grads = (jax.grad(loss, allow_int=True) if gradient == "float0" else ss.grad(loss))(params)
    tx, alone = ss.stabilize(make(0.25)), {"w": params["w"]}
    state = tx.init(params)
    updates, new_state = tx.update(grads, state, params)
    want = make(0.25).update({"w": grads["w"]}, make(0.25).init(alone), alone)[0]
    assert types(new_state) == types(state)
    for apply in optax.apply_updates, eqx.apply_updates:
        assert_same_bits(apply(params, updates), params | optax.apply_updates(alone, want))


def test_float0_without_parameters():
    params = {"w": jnp.ones(2), "n": jnp.int8(3)}
    grads = {"w": jnp.ones(2), "n": np.zeros((), jax.dtypes.float0)}
    tx = ss.stabilize(optax.adam(0.25))
    updates, _ = tx.update(grads, tx.init(params))
    assert_same_bits(eqx.apply_updates(params, updates)["n"], params["n"])


def test_key_parameter_with_a_line_search():
    params = {"w": jnp.zeros(2), "key": jax.random.key(1)}
    loss = lambda p: distance_to_two(p["w"]) + 0 * jax.random.uniform(p["key"])
    tx = ss.stabilize(optax.lbfgs())
    value, grads = jax.value_and_grad(loss, allow_int=True)(params)
    updates, _ = tx.update(grads, tx.init(params), params, value=value, grad=grads, value_fn=loss)
    new = eqx.apply_updates(params, updates)
    assert new["key"] is params["key"]
    assert loss(new) < value


@pytest.mark.parametrize("pass_params", [True, False])
def test_integer_parameter_with_a_float_gradient(pass_params):
    tx, params = ss.stabilize(optax.adam(0.25)), {"n": jnp.array([1, 2]), "w": jnp.ones(2)}
    grads = {"n": jnp.ones(2), "w": jnp.ones(2)}
    with pytest.raises(ss.DriftError, match=r"\['n'\].*Make it a float"):
        tx.update(grads, tx.init(params), params if pass_params else None)


def test_complex_gradient_for_a_real_parameter_is_refused():
    tx, w = ss.stabilize(optax.sgd(0.5)), jnp.ones(2)
    with pytest.raises(ss.DriftError, match="imaginary"):
        tx.update(w * 1j, tx.init(w), w)


@pytest.mark.parametrize(
    ("start", "change", "message"),
    [
        ({"n": i32(0)}, lambda s: {"n": s["n"] + 0.5}, "fraction"),
        ({"n": None}, lambda s: {"n": f32(1)}, "None -> float32"),
        ({"n": f32(0)}, lambda s: s.update(m=s["n"]) or s, "absent"),
    ],
)
def test_state_that_cannot_be_repaired(start, change, message):
    tx = ss.stabilize(custom(start, change))
    with pytest.raises(ss.DriftError, match=message):
        tx.update(1.0, tx.init(1.0))


def test_raise_reports_state_and_updates():
    tx = ss.stabilize(optax.trace(0.9), on_drift="raise", weights="nearest")
    w = {"w": jnp.ones(2, bf16)}
    with pytest.raises(ss.DriftError, match="optax") as caught:
        tx.update({"w": jnp.ones(2)}, tx.init(w), w)
    assert [d.path for d in caught.value.drifts] == ["state.trace['w']", "updates['w']"]


def test_warn_repairs_and_reports():
    tx = ss.stabilize(optax.trace(0.9), on_drift="warn", weights="nearest")
    w = {"w": jnp.ones(2, bf16)}
    state = tx.init(w)
    with pytest.warns(ss.DriftWarning, match=r"promoted at optax") as caught:
        new = tx.update({"w": jnp.ones(2)}, state, w)[1]
    assert [d.path for d in caught[0].message.drifts] == ["state.trace['w']", "updates['w']"]
    assert types(new) == types(state)


@pytest.mark.slow
@pytest.mark.parametrize("on_drift", ["raise", "warn"])
@pytest.mark.parametrize("options", [{}, {"state_dtype": bf16}, *SOME_PROTECTED.values()])
def test_storage_is_not_drift(options, on_drift):
    tx = ss.stabilize(optax.adam(0.25), on_drift=on_drift, **options)
    w = jnp.ones(2, bf16)
    assert tx.update(jnp.ones(2), tx.init(w), w)[0].dtype == bf16


@pytest.mark.parametrize(
    ("tx", "options", "error", "message"),
    [
        (optax.adam, {}, TypeError, r"call it first, as in adam\(...\)"),
        (optax.MultiSteps, {}, TypeError, "optax optimizer"),
        ("adam", {}, TypeError, "not str"),
        (optax.identity(), {"on_drift": "widen"}, ValueError, "on_drift must be 'cast' or 'raise'"),
        (optax.identity(), {"updates_like": "param"}, ValueError, "updates_like"),
        (optax.identity(), {"rounding": "up"}, ValueError, "rounding"),
        (optax.identity(), {"check_values": "no"}, ValueError, "check_values"),
    ],
)
def test_bad_input(tx, options, error, message):
    with pytest.raises(error, match=message):
        ss.stabilize(tx, **options)
