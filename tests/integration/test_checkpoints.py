import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import (
    PROTECTED,
    STOCHASTIC,
    assert_close,
    assert_same_bits,
    bf16,
    f32,
    run_counting,
    training_step,
)

import stable_state as ss


def through_orbax(tree, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", template)


def through_flax(tree, template, _):
    return flax.serialization.from_bytes(template, flax.serialization.to_bytes(tree))


def through_equinox(tree, template, folder):
    eqx.tree_serialise_leaves(folder / "saved.eqx", tree)
    return eqx.tree_deserialise_leaves(folder / "saved.eqx", template)


formats = pytest.mark.parametrize("reload", [through_orbax, through_flax, through_equinox])


def setup(tx, sharded=False):
    params = {"w": jnp.linspace(-1, 1, 64).astype(bf16)}
    if sharded:
        mesh = Mesh(np.array(jax.devices()), ("d",))
        params = jax.device_put(params, NamedSharding(mesh, PartitionSpec("d")))
    step = training_step(tx, lambda p: jnp.sum(jnp.sin(p["w"])), f32)
    return jax.jit(step), (params, tx.init(params))


@formats
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("options", [{}, {"state_dtype": f32}, STOCHASTIC, *PROTECTED.values()])
def test_a_run_resumes_to_the_same_bits(reload, options, sharded, tmp_path):
    step, start = setup(ss.stabilize(optax.adam(0.05), **options), sharded)
    middle, _ = run_counting(step, start, 5)
    restored = ss.cast_like(reload(middle, start, tmp_path), start)
    resumed, compiles = run_counting(step, restored, 5)
    assert_same_bits(resumed, run_counting(step, middle, 5)[0])
    assert compiles == 0


@formats
def test_a_bare_checkpoint_loads_into_the_wrapped_optimizer(reload, tmp_path):
    bare, w = optax.adam(0.05), {"w": jnp.ones(4)}
    saved = bare.update(w, bare.init(w))[1]
    tx = ss.stabilize(bare)
    assert_same_bits(tx.update(w, reload(saved, tx.init(w), tmp_path)), bare.update(w, saved))


@pytest.mark.parametrize(
    "options", [{"state_dtype": f32}, STOCHASTIC, PROTECTED["8bit-compensated"]]
)
def test_a_drifted_bare_state_is_brought_to_the_template(options):
    bare_step, bare_start = setup(optax.adam(0.05))
    (params, drifted), _ = run_counting(bare_step, bare_start)
    step, (like, fresh) = setup(ss.stabilize(optax.adam(0.05), **options), sharded=True)
    state = ss.convert_state(drifted, fresh)
    (resumed, _), compiles = run_counting(step, (ss.cast_like(params, like), state))
    assert compiles == 1
    assert_close(resumed["w"], run_counting(bare_step, (params, drifted))[0][0]["w"], atol=0.03)
