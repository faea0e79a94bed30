import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import bf16, mesh_of, recent_jax

import stable_state as ss

SIZE = 1 << 20
PARAMS = {"<w>": jax.ShapeDtypeStruct((1024, 1024), bf16)}
TX = ss.stabilize(optax.MultiSteps(optax.adam(0.1), 2), state_dtype="8bit", weights="compensated")


def step(params, state, grads, unused=None):
    updates, state = TX.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def test_the_figures_are_the_compilers_and_the_state_is_listed_by_field():
    jitted = jax.jit(step, donate_argnums=(0, 1), static_argnums=3)
    args = PARAMS, jax.eval_shape(TX.init, PARAMS), PARAMS, "static"
    memory = ss.memory(jitted, *args)
    plan = jitted.lower(*args).compile().memory_analysis()
    assert (memory.arguments, memory.temporary) == (
        plan.argument_size_in_bytes,
        plan.temp_size_in_bytes,
    )
    assert 0 <= memory.peak - memory.arguments - memory.temporary < 1000
    assert sum(memory.parts.values()) == memory.arguments
    large = {name: size / SIZE for name, size in memory.parts.items() if size >= SIZE}
    assert large == {"params": 2, "grads": 2, "state.acc_grads": 4} | dict.fromkeys(
        ["state.mu", "state.nu", "state.residuals"], 1
    )
    assert (memory.not_donated, memory.fits) == ((), None)
    assert "state.acc_grads 4.19 MB" in " ".join(str(memory).split())


def test_a_large_argument_that_is_not_donated_is_pointed_out():
    def average(old, new, small):
        return old + new, small + 1

    args = PARAMS["<w>"], PARAMS["<w>"], jnp.ones(3)
    memory = ss.memory(average, *args)
    assert memory.not_donated == ("old",)
    assert "old is not donated" in str(memory)
    assert memory.peak > 6 * SIZE
    assert ss.memory(jax.jit(average, donate_argnums=0), *args).not_donated == ()
    assert ss.memory(eqx.filter_jit(average, donate="all"), *args).not_donated == ()


def test_it_counts_what_one_device_holds():
    rows = NamedSharding(mesh_of(), PartitionSpec("d"))
    w = PARAMS["<w>"]
    assert ss.memory(lambda w: -w, w.update(sharding=rows)).parts == {"w": SIZE // 2}
    placing = jax.jit(
        lambda w: -w, in_shardings=rows, out_shardings=NamedSharding(rows.mesh, PartitionSpec())
    )
    memory = ss.memory(placing, w)
    assert (memory.arguments, memory.peak - memory.temporary) == (SIZE // 2, 5 * SIZE // 2)


def test_it_says_whether_the_step_fits_and_escapes_names():
    memory = ss.memory(lambda w: -w, jnp.ones(250))
    small = dataclasses.replace(memory, capacity=1500, parts={"<w>": 1000})
    assert "does not fit in 1.50 kB" in str(small)
    assert "It fits" in str(dataclasses.replace(memory, capacity=2500))
    assert "&lt;w&gt;" in small._repr_html_()


@recent_jax
def test_it_names_the_largest_temporary_on_this_machines_devices():
    cube = lambda w: jnp.tanh(w @ w) @ w
    memory = ss.memory(jax.jit(cube), jax.ShapeDtypeStruct((1024, 1024), jnp.float32))
    again = ss.memory(jax.jit(cube), jax.ShapeDtypeStruct((1024, 1024), jnp.float32))
    assert again.largest == memory.largest
    assert sum(each.size for each in memory.largest) == memory.temporary > 0
    assert {each.type for each in memory.largest} == {"f32[1024,1024]"}
    assert {each.line.number for each in memory.largest} == {cube.__code__.co_firstlineno}


def test_the_capacity_is_the_limit_and_not_what_is_in_use(monkeypatch):
    statistics = {"bytes_limit": 3000, "bytes_in_use": 10, "peak_bytes_in_use": 20}
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: statistics)
    memory = ss.memory(lambda w: -w, jnp.ones(250))
    assert (memory.capacity, memory.fits) == (3000, True)


def test_an_unused_argument_counts_only_if_jit_keeps_it():
    first, w = (lambda w, unused: -w), jnp.ones(250)
    assert ss.memory(jax.jit(first), w, unused=w).parts == {"w": 1000}
    assert ss.memory(jax.jit(first, keep_unused=True), w, unused=w).arguments == 2000


def test_bad_input(monkeypatch):
    def no_plugin(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", no_plugin)
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [])
    with pytest.raises(ImportError, match=r"pip install \".\[h100\]\""):
        ss.memory(jnp.negative, jnp.ones(2), on="H100")
    with pytest.raises(ValueError, match="on must be 'A100' or 'H100' or 'H200' or None"):
        ss.memory(jnp.negative, jnp.ones(2), on="TPU")


def test_what_a_partial_binds_counts_as_arguments():
    scaled = jax.jit(lambda w, x, *, scale: w * scale + x, donate_argnums=0)
    bound = functools.partial(jax.tree_util.Partial(scaled, jnp.ones(250)), scale=jnp.ones(250))
    memory = ss.memory(bound, jnp.ones(250))
    assert (memory.parts, memory.peak) == ({"w": 1000, "x": 1000, "scale": 1000}, 3000)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_users_compilation_cache_is_as_it_was_afterwards(is_enabled):
    jax.config.update("jax_enable_compilation_cache", is_enabled)
    try:
        ss.memory(jnp.negative, jnp.ones(2))
        assert jax.config.jax_enable_compilation_cache == is_enabled
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
