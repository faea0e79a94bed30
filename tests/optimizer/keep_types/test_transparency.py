"""The inner optimizer sees what it would see bare."""

import dataclasses
import functools
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from catalogue import OPTIMIZERS
from support import (
    EIGHT_BIT,
    PROTECTED,
    STOCHASTIC,
    Strict,
    assert_close,
    assert_same_bits,
    bf16,
    eager_and_jit,
    f32,
    fixed_step,
    iterate,
    on_host,
    recent_jax,
    run_counting,
    types,
)

import stable_state as ss

PROMOTING = [{"state_dtype": f32}, STOCHASTIC, PROTECTED["8bit-compensated"]]
promoting = pytest.mark.parametrize("options", PROMOTING, ids=["f32", "bf16", "8bit"])
any_setting = pytest.mark.parametrize(
    "options", [{}, *PROMOTING], ids=["default", "f32", "bf16", "8bit"]
)


def first_update(tx, grads, params, **extra):
    return tx.update(grads, tx.init(params), params, **extra)[0]


class Described(optax.GradientTransformationExtraArgs):
    def twice(self, grads, params):
        return self.update(grads, self.update(grads, self.init(params), params)[1], params)


class Overriding(optax.GradientTransformation):
    def update(self, grads, state, params=None):
        return self[1](2 * grads, state, params)


@dataclasses.dataclass(frozen=True)
class Duck:
    init: object
    update: object
    name: str = "duck"


def test_its_class_survives():
    w, trace = jnp.ones(2, bf16), optax.trace(1.0)
    described = Described(*trace)
    described.note = "kept"
    stable = ss.stabilize(described, weights="nearest")
    assert (type(stable), stable.note) == (Described, "kept")
    assert_same_bits(stable.twice(jnp.ones(2), w)[1].trace, 2 * w)
    stable = ss.stabilize(Overriding(*trace), weights="nearest")
    assert type(stable) is Overriding
    assert_same_bits(stable.update(jnp.ones(2), stable.init(w), w)[1].trace, 2 * w)
    stable = ss.stabilize(Duck(*trace))
    assert (stable.name, first_update(stable, jnp.ones(2), w).dtype) == ("duck", bf16)


is_base = lambda p: jax.tree.map(lambda x: x.dtype == bf16, p)
is_adapter = lambda p: jax.tree.map(lambda x: x.dtype != bf16, p)
labels = lambda p: jax.tree.map(lambda base: "freeze" if base else "train", is_base(p))
by_label = optax.multi_transform({"train": optax.adam(0.1), "freeze": optax.set_to_zero()}, labels)
BY_DTYPE = {
    "labels": by_label,
    "stateless": optax.chain(optax.masked(optax.set_to_zero(), is_base), optax.sgd(0.1)),
    "decay": optax.adamw(0.1, weight_decay=1.0, mask=is_adapter),
    "injected": optax.inject_hyperparams(optax.adamw, static_args="mask", hyperparam_dtype=f32)(
        0.1, weight_decay=1.0, mask=is_adapter
    ),
    "accumulated": optax.MultiSteps(by_label, 1),
    "guarded": optax.apply_if_finite(by_label, 1),
    "in the user's own closure": optax.GradientTransformation(
        by_label.init, functools.partial(lambda tx, *args: tx.update(*args), by_label)
    ),
}


@pytest.mark.slow
@promoting
@eager_and_jit
@pytest.mark.parametrize("name", BY_DTYPE)
def test_masks_see_the_users_dtypes(options, wrap, name):
    params = {"base": jnp.ones(4, bf16), "adapter": jnp.ones(4)}
    got = wrap(lambda p: first_update(ss.stabilize(BY_DTYPE[name], **options), p, p))(params)
    want = (-0.1, -0.2) if name in ("decay", "injected") else (0, -0.1)
    assert_close([got["base"][0], got["adapter"][0]], want, atol=0.005)


@pytest.mark.parametrize(
    "tx",
    [
        optax.stateless_with_tree_map(lambda g, p: g if p.dtype == bf16 else g + p),
        optax.GradientTransformation(
            lambda p: {k: 0 * x for k, x in p.items() if x.dtype == f32}, lambda g, s, p: (g, s)
        ),
    ],
)
def test_a_dtype_rule_that_is_no_mask_is_refused(tx):
    with pytest.raises(ss.DriftError, match=r"treats leaves by their dtype.*\['base'\].*by path"):
        ss.stabilize(tx).init({"base": jnp.ones(4, bf16), "adapter": jnp.ones(4)})


def test_a_dtype_rule_that_freezes_is_followed():
    tx = optax.stateless_with_tree_map(lambda g, p: jnp.zeros_like(g) if p.dtype == bf16 else g)
    params = {"base": jnp.ones(4, bf16), "adapter": jnp.ones(4)}
    assert not first_update(ss.stabilize(tx, state_dtype=f32), params, params)["base"].any()


@pytest.mark.parametrize("name", sorted({"dadapt_adamw", "galore", "muon"} & OPTIMIZERS.keys()))
def test_functions_that_optax_calls_inside_update_see_the_users_dtypes(name):
    seen = set()

    def spy(tree):
        seen.update(x.dtype for x in jax.tree.leaves(tree))
        if name == "dadapt_adamw":
            return jax.tree.map(lambda _: True, tree)
        numbers = getattr(
            optax.contrib, f"{'Muon' if name == 'muon' else 'GaLore'}DimensionNumbers"
        )
        return jax.tree.map(lambda _: numbers(0, 1), tree)

    keyword = {"dadapt_adamw": "weight_decay_mask", "galore": "weight_dimension_numbers"}
    keyword = keyword.get(name, "muon_weight_dimension_numbers")
    if keyword not in inspect.signature(OPTIMIZERS[name]).parameters:
        pytest.skip("older optax has no such argument")
    params = {"w": jnp.ones((4, 4), bf16)}
    tx = ss.stabilize(OPTIMIZERS[name](0.1, **{keyword: spy}))
    jax.eval_shape(lambda: first_update(tx, params, params))
    assert seen == {jnp.dtype(bf16)}


@pytest.mark.slow
@any_setting
@pytest.mark.parametrize("grad", [ss.grad, functools.partial(jax.grad, allow_int=True)])
@pytest.mark.parametrize(
    ("mask", "slot"),
    [
        (lambda p: {name: x.ndim > 1 for name, x in p.items()}, None),
        (lambda p: jax.tree.map(lambda x: x.ndim > 1, p), None),
        (lambda p: {name: name == "w" for name in p}, optax.MaskedNode()),
    ],
)
def test_masks_see_integer_leaves_and_state_keeps_its_released_tree(options, grad, mask, slot):
    params = {"w": jnp.ones((2, 2)), "rows": jnp.arange(2)}
    tx = ss.stabilize(optax.masked(optax.adam(0.1), mask), **options)
    updates = first_update(tx, grad(lambda p: p["w"].sum())(params), params)
    assert_close(updates["w"], -0.1, atol=1e-4)
    assert_same_bits(updates["rows"], jnp.zeros_like(params["rows"]))
    assert type(ss.plain_state(tx.init(params)).inner_state[0].mu["rows"]) is type(slot)


def test_tree_map_params_with_frozen_leaves():
    params, tx = {"w": jnp.ones(2), "rows": jnp.arange(2)}, ss.stabilize(optax.trace(0.9))
    add = lambda x, p: None if x is None else x + p
    state = optax.tree_utils.tree_map_params(
        tx, add, tx.init(params), params, is_leaf=lambda x: x is None
    )
    assert_same_bits(state.trace, {"w": params["w"], "rows": None})


class Scaled(eqx.Module):
    weight: jax.Array
    scale: float
    dropout: eqx.nn.Dropout

    def __call__(self, x):
        return self.dropout(self.scale * self.weight * x, key=jax.random.key(0)).sum()


@pytest.mark.slow
@any_setting
@pytest.mark.parametrize("start", [lambda m: m, lambda m: eqx.filter(m, eqx.is_array)])
@pytest.mark.parametrize("passed", [lambda m: m, lambda m: eqx.filter(m, eqx.is_array)])
def test_filter_grads_gradients_fit_an_unfiltered_model(options, start, passed):
    model = Scaled(jnp.ones(8), 2.0, eqx.nn.Dropout(0.25))
    tx = ss.stabilize(optax.adamw(0.1, weight_decay=0.5), **options)
    grads, state = eqx.filter_grad(lambda m: m(1.0))(model), tx.init(start(model))
    updates, new_state = eqx.filter_jit(tx.update)(grads, state, passed(model))
    new = eqx.apply_updates(model, updates)
    assert (new.scale, new.dropout, type(new.scale)) == (2.0, model.dropout, float)
    assert not ss.diff(state, new_state)
    assert_close(new.weight, 0.95 - 0.1 * (grads.weight > 0), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, EIGHT_BIT])
@pytest.mark.parametrize(
    "name", ["flatten", "lbfgs", "schedule_free_adamw", "labelled", *OPTIMIZERS.keys() & {"muon"}]
)
def test_an_unfiltered_model_under_optimizers_that_are_not_elementwise(options, name):
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0)), eqx.nn.Dropout(0.5)
    loss = lambda m: jnp.sum(m[0](jnp.ones(2)) ** 2)
    by_kind = lambda m: jax.tree.map(lambda x: "train" if eqx.is_array(x) else "freeze", m)
    labelled = optax.multi_transform(
        {"train": optax.adam(0.01), "freeze": optax.set_to_zero()}, by_kind
    )
    tx = ss.stabilize(labelled if name == "labelled" else OPTIMIZERS[name](0.01), **options)
    value, grads = eqx.filter_value_and_grad(loss)(model)
    extra = {"value": value, "grad": grads, "value_fn": loss} if name == "lbfgs" else {}
    new = eqx.apply_updates(model, tx.update(grads, tx.init(model), model, **extra)[0])
    assert new[1] == model[1]
    assert loss(new) < value


def test_a_traced_dropout_rate_is_not_trained():
    model = eqx.nn.Linear(4, 4, key=jax.random.key(0)), eqx.nn.Dropout(0.5)
    tx = ss.stabilize(optax.adamw(0.1, weight_decay=0.1))
    loss = lambda m: m[1](m[0](jnp.ones(4)), key=jax.random.key(0), inference=False).sum()

    def step(_, carry):
        updates, state = tx.update(ss.grad(loss)(carry[0]), carry[1], carry[0])
        return eqx.apply_updates(carry[0], updates), state

    trained, _ = ss.fori_loop(0, 3, step, (model, tx.init(model)))
    assert trained[1].p == 0.5
    assert loss(trained) < loss(model)


class Model:
    rate = 0.5

    def __call__(self, w):
        assert w.dtype == bf16
        return w.sum()


@any_setting
def test_extra_arguments_keep_their_attributes_and_stay_pytrees(options):
    def update(grads, state, params, *, model, value_fn):
        (scale,) = jax.tree.leaves(value_fn)
        value = jax.jit(lambda f, p: f(p))(value_fn, params)
        return grads * model.rate * scale * value / model(params), state

    tx, w = (
        ss.stabilize(optax.GradientTransformationExtraArgs(lambda _: (), update), **options),
        jnp.ones(2, bf16),
    )
    value_fn = jax.tree_util.Partial(lambda scale, w: Model()(w), bf16(4))
    assert_close(first_update(tx, w, w, model=Model(), value_fn=value_fn), 2)


@any_setting
def test_a_function_that_needs_no_adapting_is_itself(options):
    seen = []
    spy = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, s, p, value_fn: seen.append(value_fn) or (g, s)
    )
    first_update(ss.stabilize(spy, **options), jnp.ones(2), jnp.ones(2), value_fn=jnp.sum)
    assert seen[-1] is jnp.sum


@eager_and_jit
@pytest.mark.parametrize(
    "options", [{}, {"state_dtype": f32}, STOCHASTIC, PROTECTED["bfloat16-compensated"]]
)
def test_a_node_that_calls_asarray(wrap, options):
    tx, w = ss.stabilize(optax.adam(0.25), **options), Strict(jnp.ones(2, bf16))
    assert_close(wrap(tx.update)(w, tx.init(w), w)[0].value, -0.25, atol=0.01)


@any_setting
def test_init_may_read_concrete_weights(options):
    total = optax.GradientTransformation(lambda p: f32(float(p.sum())), lambda u, s, p=None: (u, s))
    tx, w = ss.stabilize(optax.chain(optax.trace(0.9), total), **options), jnp.ones(4, bf16)
    assert ss.plain_state(tx.update(w, tx.init(w), w)[1])[1] == 4


@pytest.mark.parametrize(
    "scales", [(2.0, f32(2)), (f32(2), 2.0), (jnp.asarray(2.0), f32(2)), (f32(2), jnp.asarray(2.0))]
)
def test_an_eager_update_does_not_depend_on_earlier_calls(scales):
    def make():
        update = lambda u, state, params=None, *, scale: (u * scale, state)
        inner = optax.GradientTransformationExtraArgs(lambda _: (), update)
        return ss.stabilize(optax.apply_if_finite(inner, 2), updates_like=None)

    used, g = make(), jnp.ones(4, bf16)
    for scale in scales:
        assert_same_bits(*(first_update(tx, g, g, scale=scale) for tx in (used, make())))


def measured():
    """What `optax.monitor` does, which older optax lacks."""
    if hasattr(optax, "monitor"):
        return optax.monitor({"norm": jnp.linalg.norm})
    return optax.GradientTransformation(
        lambda _: {}, lambda g, s, p: (g, {"norm": jnp.linalg.norm(g)})
    )


@pytest.mark.slow
@any_setting
@pytest.mark.parametrize("name", ["monitor", "lookahead"])
def test_an_optimizer_that_outgrows_its_state_names_a_cure_that_works(options, name):
    grads = params = jnp.ones(4)
    bare = optax.chain(optax.sgd(0.125, 0.5), measured())
    if name == "lookahead":
        bare = optax.lookahead(
            optax.apply_if_finite(optax.sgd(0.125, 0.5), 2), 2, 0.5, reset_state=True
        )
        params = optax.LookaheadParams.init_synced(params)
    tx = ss.stabilize(bare, **options)
    names = {
        "stable_state": ss,
        "tx": tx,
        "grads": grads,
        "params": params,
        "state": tx.init(params),
    }
    with pytest.raises(ss.DriftError) as caught:
        tx.update(grads, tx.init(params), params)
    exec(str(caught.value).splitlines()[-1].strip(), names)
    got = iterate(fixed_step(tx, grads), (params, names["state"]), 3)[0]
    assert_close(
        got, run_counting(fixed_step(bare, grads), (params, bare.init(params)))[0][0], atol=1e-6
    )


@pytest.mark.slow
@recent_jax
@eager_and_jit
@pytest.mark.parametrize(
    "options", [{"on_drift": "raise"}, STOCHASTIC, EIGHT_BIT, PROTECTED["8bit-compensated"]]
)
def test_state_on_the_host_is_fetched_and_goes_back(wrap, options):
    tx = ss.stabilize(optax.adam(0.125), **options)
    w = jax.device_put(jnp.ones(256, bf16 if "weights" in options else f32), jax.devices()[0])
    step, start = wrap(fixed_step(tx, jnp.ones(256))), (w, on_host(tx.init(w)))
    got, want = step(step(start)), step(step((w, tx.init(w))))
    assert_same_bits(got, want)
    assert types(got) == types(start)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(got[1])} == {"pinned_host"}
    assert_same_bits(ss.master_weights(*got), ss.master_weights(*want))
