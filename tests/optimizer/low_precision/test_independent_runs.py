"""One run on each device communicates nothing, and the shards of one array still agree."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec
from support import EIGHT_BIT, assert_close, bf16, mesh_of

import stable_state as ss

ROWS = PartitionSpec("d")
W = jnp.ones((4, 64), bf16)
RATES = jnp.array([0.1, 0.05, 5.0, 0.2])


def sharded(function, check_vma, in_specs=ROWS, out_specs=ROWS):
    specs = {"in_specs": in_specs, "out_specs": out_specs}
    return jax.jit(jax.shard_map(function, mesh=mesh_of(), check_vma=check_vma, **specs))


def descend(tx, rate, w, state):
    """Each run stops at its own step, so a collective in the loop would hang."""

    def step(carry):
        w, state, steps = carry
        updates, state = tx.update(rate * w, state, w)
        return optax.apply_updates(w, updates), state, steps + 1

    going = lambda carry: carry[2] < 200 + 100 * rate.sum()
    return ss.while_loop(going, step, (w, state, 0 * rate.sum()))[0]


def per_device(way, run):
    return jax.pmap(run) if way == "pmap" else sharded(run, check_vma=way == "checked")


@pytest.mark.slow
@pytest.mark.parametrize("init_is_inside", [True, False])
@pytest.mark.parametrize("way", ["pmap", "checked", "unchecked"])
def test_a_sweep_has_no_collective_and_survives_a_run_that_diverges(way, init_is_inside):
    tx = ss.stabilize(
        optax.sgd(1.0, momentum=0.9), **EIGHT_BIT, shard_axes=None if way == "checked" else ()
    )
    shared = None if init_is_inside else tx.init(W[0] if way == "pmap" else W[:1])
    run = per_device(way, lambda rate, w: descend(tx, rate.sum(), w, shared or tx.init(w)))
    assert "all_reduce" not in run.lower(RATES, W).as_text()
    assert (abs(np.asarray(run(RATES, W), np.float32)).max(1) < 1e-3).tolist() == [1, 1, 0, 1]


def test_shards_beside_a_replicated_leaf_agree_when_init_runs_in_shard_map():
    tx = ss.stabilize(optax.trace(0.5), **EIGHT_BIT)
    grads = [jnp.array([1e-3, 1e-2, 1, 10])[:, None] * jnp.ones(1024), jnp.ones(1024)]
    specs = jax.tree.map(
        lambda x: ROWS if x.ndim == 2 else PartitionSpec(), jax.eval_shape(tx.init, grads)
    )
    tx = ss.stabilize(optax.trace(0.5), **EIGHT_BIT)
    run = lambda g: jax.lax.fori_loop(0, 30, lambda _, s: tx.update(g, s, g)[1], tx.init(g))
    state = sharded(run, True, ([ROWS, PartitionSpec()],), specs)(grads)
    assert_close(ss.plain_state(jax.device_get(state)).trace[0].mean(1), 2 * grads[0][:, 0], 0.03)


def test_the_types_show_the_shards_of_a_restored_state():
    make = lambda: ss.stabilize(optax.trace(0.5), **EIGHT_BIT)
    grads = jnp.array([1e-3, 1e-2, 1, 10])[:, None] * jnp.ones(1024)
    state = make().init(grads)
    specs = jax.tree.map(lambda x: ROWS if x.ndim == 2 else PartitionSpec(), state)
    tx = make()
    run = lambda g, s: jax.lax.fori_loop(0, 30, lambda _, s: tx.update(g, s, g)[1], s)
    state = sharded(run, True, (ROWS, specs), specs)(grads, state)
    assert_close(ss.plain_state(jax.device_get(state)).trace.mean(1), 2 * grads[:, 0], 0.03)
