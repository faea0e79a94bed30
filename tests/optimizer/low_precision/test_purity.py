"""`update` depends only on its arguments and the optimizer's settings."""

import pickle
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import serialize_executable
from jax.sharding import PartitionSpec
from support import (
    EIGHT_BIT,
    assert_close,
    assert_same_bits,
    bf16,
    f16,
    f32,
    fixed_step,
    mesh_of,
    per_device,
)

import stable_state as ss

OPTIMIZERS = {
    "adam": lambda: optax.adam(0.01),
    "pinned, in a cond": lambda: optax.apply_if_finite(optax.adam(0.01, mu_dtype=bf16), 2),
    "masked by dtype": lambda: optax.masked(
        optax.trace(0.9), lambda tree: jax.tree.map(lambda x: x.dtype != f16, tree)
    ),
}
OPTIONS = [{}, EIGHT_BIT, {"state_dtype": bf16}, {"weights": "stochastic"}, {"state_dtype": f32}]
DTYPES = st.sampled_from([f32, bf16, f16])


def model(dtype, size=8):
    return {"w": jnp.linspace(1, 2, size, dtype=dtype), "gain": jnp.ones(size)}


def outcome(tx, grads, state, params):
    """The program that `update` traces to, or its refusal."""
    try:
        return str(jax.make_jaxpr(lambda *args: tx.update(*args))(grads, state, params))
    except (TypeError, ValueError) as error:
        return type(error), str(error)


@pytest.mark.filterwarnings("ignore::stable_state.PrecisionWarning")
@settings(max_examples=40)
@given(
    st.sampled_from(sorted(OPTIMIZERS)),
    st.sampled_from(OPTIONS),
    st.tuples(DTYPES, DTYPES, st.booleans()),
    st.lists(st.tuples(DTYPES, st.sampled_from([8, 32]), st.booleans()), max_size=2),
)
def test_nothing_that_came_before_changes_an_update(name, options, call, earlier):
    make = lambda: ss.stabilize(OPTIMIZERS[name](), **options)
    dtype, grad_dtype, passes_params = call
    params, tx = model(dtype), make()
    state = jax.eval_shape(tx.init, params)
    arguments = model(grad_dtype), state, params if passes_params else None
    want = outcome(tx, *arguments)

    for other_dtype, size, also_updates in earlier:
        other = model(other_dtype, size)
        other_state = jax.eval_shape(tx.init, other)
        if also_updates:
            outcome(tx, other, other_state, None)
    assert outcome(tx, *arguments) == want
    restored = pickle.loads(pickle.dumps(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state)))
    assert outcome(make(), arguments[0], restored, arguments[2]) == want


@pytest.mark.slow
def test_a_restored_run_takes_the_same_steps_with_every_cache_cleared():
    make = lambda: ss.stabilize(optax.adam(0.01), **EIGHT_BIT)
    params, tx = model(bf16), make()
    carry = jax.jit(fixed_step(tx, params))((params, tx.init(params)))
    saved, want = pickle.dumps(carry), jax.jit(fixed_step(tx, params))(carry)
    modules = re.findall(rb"stable_state[\w.]*", saved)  # A private one may be renamed.
    assert set(modules) == {b"stable_state"}
    jax.clear_caches()
    assert_same_bits(jax.jit(fixed_step(make(), params))(pickle.loads(saved)), want)


@pytest.mark.slow
@pytest.mark.parametrize("options", [EIGHT_BIT, {"weights": "stochastic"}])
def test_without_params_a_state_that_may_protect_them_is_refused(options):
    tx = ss.stabilize(optax.adam(0.125), **options)
    for dtype, grad_dtype in (f32, f32), (bf16, f32), (bf16, bf16):
        with pytest.raises(ValueError, match=r"params\['w'\].*update\(grads, state, params\)"):
            jax.jit(tx.update)(model(grad_dtype), tx.init(model(dtype)))
    tx = ss.stabilize(optax.adam(0.125), **options | {"weights": "nearest"})
    assert_close(tx.update(model(f32), tx.init(model(f32)))[0]["w"], -0.125, rtol=0.01)


@pytest.mark.parametrize("options", OPTIONS)
def test_the_structure_of_a_state_and_a_compiled_step_can_be_pickled(options):
    tx, params = ss.stabilize(optax.adam(0.1), **options), model(bf16)
    state = tx.init(params)
    leaves, structure = pickle.loads(pickle.dumps(jax.tree.flatten(state)))
    assert structure == jax.tree.structure(state)
    assert type(structure.unflatten(leaves)) is type(state)
    compiled = jax.jit(tx.update).lower(params, state, params).compile()
    _, in_tree, _ = pickle.loads(pickle.dumps(serialize_executable.serialize(compiled)))
    assert in_tree == compiled.in_tree


@pytest.mark.parametrize("options", OPTIONS)
def test_states_of_one_structure_match_whatever_they_were_made_for(options):
    tx = ss.stabilize(optax.adam(0.1), **options)
    states = [tx.init(model(bf16)), tx.init(model(f16, 32))]
    states.append(getattr(ss, type(states[0]).__name__)(*states[0]))
    in_a_map = lambda x: x * len({jax.tree.structure(state) for state in states})
    assert in_a_map(1) == 1
    assert per_device(in_a_map, jnp.ones(4)).tolist() == [1] * 4


@pytest.mark.parametrize("options", [{}, {"state_dtype": bf16}, {"weights": "compensated"}])
def test_a_state_with_a_head_cut_off_matches_a_fresh_one(options):
    tx, body = ss.stabilize(optax.adam(0.1), **options), {"gain": jnp.ones(8, bf16)}
    is_model = lambda node: isinstance(node, dict)
    without_head = lambda node: {"gain": node["gain"]} if is_model(node) else node
    cut = jax.tree.map(without_head, tx.init(model(bf16) | body), is_leaf=is_model)
    assert type(cut) is ss.PrecisionState
    assert not ss.diff(tx.update(body, cut, body)[1], tx.init(body))


def test_a_state_matches_the_tree_of_a_resized_or_hand_built_one():
    tx = ss.stabilize(optax.adam(0.1), **EIGHT_BIT)
    small, large = tx.init(model(bf16)), tx.init(model(bf16, 32))
    for other in large, ss.EightBitState(*large):
        assert jax.tree.map(lambda a, b: b.size // a.size, small, other).inner[0].mu["w"] == 4
    assert isinstance(small, ss.EightBitState)


GRADS = jnp.array([1e-3, 1e-2, 1, 10])[:, None] * jnp.ones(256)


def on_shards(update, state):
    specs = jax.tree.map(lambda x: PartitionSpec("d") if x.ndim == 2 else PartitionSpec(), state)
    run = lambda g, s: jax.lax.fori_loop(0, 30, lambda _, s: update(g, s, g)[1], s)
    in_specs = PartitionSpec("d"), specs
    mapped = jax.shard_map(run, mesh=mesh_of(), in_specs=in_specs, out_specs=specs, check_vma=False)
    return ss.plain_state(jax.device_get(jax.jit(mapped)(GRADS, state))).trace.mean(1)


@pytest.mark.parametrize("format", ["8bit", bf16])
def test_shard_axes_says_that_unchecked_arrays_are_shards(format):
    # The format depends on the size of the whole leaf, which no shard shows either.
    store = lambda _, leaf: format if leaf.size > 256 else f32
    make = lambda: ss.stabilize(optax.trace(0.5), store=store, shard_axes="d")
    state = pickle.loads(pickle.dumps(make().init(GRADS)))
    assert_close(on_shards(make().update, state), 2 * GRADS[:, 0], 0.03)


def test_without_shard_axes_unchecked_arrays_are_refused():
    make = lambda **options: ss.stabilize(optax.trace(0.5), **EIGHT_BIT, **options)
    state = make().init(GRADS)
    assert type(state) is ss.EightBitState
    with pytest.raises(ss.DriftError, match=r"inner.trace .*shard_axes=\('d',\).*shard_axes=\(\)"):
        on_shards(make().update, state)
    with pytest.raises(ss.DriftError, match=r"no such axes as shard_axes=\('data',\)"):
        on_shards(make(shard_axes="data").update, state)
    with pytest.raises(TypeError, match="shard_axes must be"):
        make(shard_axes=0)
    assert_close(on_shards(make(shard_axes=("d",)).update, state), 2 * GRADS[:, 0], 0.03)


def test_shard_axes_under_pmap_and_outside_any_map():
    tx = ss.stabilize(optax.trace(0.5), **EIGHT_BIT, shard_axes="d")
    state = tx.init(GRADS)
    run = lambda g, s: jax.lax.fori_loop(0, 30, lambda _, s: tx.update(g, s, g)[1], s)
    axes = jax.tree.map(lambda x: 0 if x.ndim == 2 else None, state)
    for each in run, jax.pmap(run, "d", in_axes=(0, axes), out_axes=axes):
        decoded = ss.plain_state(jax.device_get(each(GRADS, state))).trace
        assert_close(decoded.mean(1), 2 * GRADS[:, 0], 0.05)


@pytest.mark.parametrize("options", [{}, {"state_dtype": bf16}, {"weights": "compensated"}])
@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        (f32, bf16, "float32 weights.*is bfloat16"),
        (bf16, f32, "half-precision weights.*is float32"),
    ],
)
def test_weights_that_changed_their_dtype_since_init(options, then, now, message):
    tx, params = ss.stabilize(optax.adam(0.1), **options), model(now)
    state = tx.init(model(then))
    with pytest.raises(ss.DriftError, match=f"init makes for {message}.*convert_state"):
        tx.update(params, state, params)
    tx.update(params, ss.convert_state(state, tx.init(params)), params)


@pytest.mark.parametrize("options", [{}, EIGHT_BIT, {"weights": "compensated"}])
@pytest.mark.parametrize("dtype", [f32, bf16])
def test_tree_map_params_needs_no_earlier_init(options, dtype):
    make = lambda: optax.chain(optax.clip(1.0), ss.stabilize(optax.trace(0.9), **options))
    state, tx = make().init(model(dtype)), make()
    tx.init(model(bf16 if dtype == f32 else f32))
    names = optax.tree_utils.tree_map_params(tx, lambda _: "parameter", state)
    assert names[1].trace == {"w": "parameter", "gain": "parameter"}


def test_models_that_differ_only_in_a_static_field_get_plans_of_their_own():
    class Layer(eqx.Module):
        w: jax.Array
        is_frozen: bool = eqx.field(static=True)

    def update(grads, state, params):
        return jax.tree.map(jnp.zeros_like if params.is_frozen else lambda g: -g / 1024, grads), ()

    tx = ss.stabilize(optax.GradientTransformation(lambda _: (), update))
    tx.init(Layer(jnp.ones(4096, bf16), True))
    layer = Layer(jnp.ones(4096, bf16), False)
    assert_close(tx.update(layer, tx.init(layer), layer)[0].w.mean(dtype=f32), -1 / 1024, 0.2)
