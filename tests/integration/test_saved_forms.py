"""`plain_state` and `master_weights` read a state that has lost its classes, or refuse it."""

import collections

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict
from released.cases import CASES, IDS
from released.runs_3 import flattened
from support import EIGHT_BIT, assert_close, assert_same_bits, bf16, fixed_step
from test_released_checkpoints import with_flax

import stable_state as ss

COMPENSATED = EIGHT_BIT | {"weights": "compensated"}
# Adan's fields are not in alphabetical order, and neither are eleven positions of a list.
TX = ss.stabilize(optax.chain(optax.clip(1e9), optax.adan(1e-3)), **COMPENSATED)
PARAMS = {"layers": [jnp.ones(8, bf16)] * 11}


@pytest.fixture(scope="module")
def trained():
    grads = {"layers": [jnp.full(8, 4.0**i) for i in range(11)]}
    return jax.jit(fixed_step(TX, grads))((PARAMS, TX.init(PARAMS)))


def through_flax(tree, _):
    return flax.serialization.msgpack_restore(flax.serialization.to_bytes(tree))


def through_orbax(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved")


def by_name(tree):
    name = lambda keys: jax.tree_util.keystr(keys, simple=True, separator="/")
    return {name(keys): x for keys, x in jax.tree.leaves_with_path(tree)}


@pytest.mark.parametrize("restore", [through_flax, through_orbax])
def test_a_checkpoint_with_no_template(trained, restore, tmp_path):
    saved = restore({"params": trained[0], "state": trained[1]}, tmp_path)
    masters = ss.master_weights(saved["params"], saved["state"])
    assert_same_bits(by_name(masters), by_name(ss.master_weights(*trained)))
    assert not np.array_equal(flattened(masters), flattened(trained[0]))
    assert_same_bits(by_name(ss.plain_state(saved["state"])), by_name(ss.plain_state(trained[1])))


def test_the_state_of_an_nnx_optimizer():
    model = nnx.Linear(8, 8, param_dtype=bf16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    want = ss.master_weights(nnx.state(model), optimizer.opt_state)
    plain = ss.plain_state(optimizer.opt_state)
    for state in nnx.state(optimizer), nnx.to_pure_dict(nnx.state(optimizer)):
        assert_same_bits(ss.master_weights(nnx.state(model), state), want)
        for read in ss.plain_state, jax.jit(ss.plain_state):
            got = read(state)["opt_state"][1][0]
            for name in "m", "n":
                assert_close(got[name]["bias"][...], getattr(plain[1][0], name)["bias"][...])


def test_a_state_restored_into_a_template_can_be_updated():
    tx = ss.stabilize(optax.sgd(0.5, 0.9), **EIGHT_BIT)
    state = tx.init(jnp.ones(2))
    restored = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    assert_close(tx.update(jnp.ones(2), restored, jnp.ones(2))[0], -0.5)


@pytest.mark.parametrize("case", CASES, ids=IDS)
def test_released_checkpoints_are_read_or_refused(case):
    params, state = with_flax(case.format)[case.name].values()
    assert_close(flattened(ss.master_weights(params, state)), case.recorded("weights"))
    has_no_checksum = (case.format == 3 and "8bit" in case.name) or "own-bytes" in case.name
    if has_no_checksum:
        with pytest.raises(ss.DriftError, match=r"which exponent.*convert_state"):
            ss.plain_state(state)
    else:
        assert_close(np.sort(flattened(ss.plain_state(state))), np.sort(case.recorded("state")))


def test_an_order_that_the_names_do_not_show_is_refused():
    params = collections.namedtuple("Weights", "z a")(jnp.ones(4), jnp.ones(4))
    tx = ss.stabilize(optax.trace(0.9), **EIGHT_BIT)
    state = tx.update(params._replace(a=params.a / 1024), tx.init(params), params)[1]
    with pytest.raises(ss.DriftError, match="convert_state"):
        ss.plain_state(jax.device_get(through_flax(state, None)))


@pytest.mark.parametrize(
    "form",
    [
        jax.tree.leaves,
        tuple,
        lambda state: flatten_dict(flax.serialization.to_state_dict(state), sep="/"),
        lambda state: state._asdict() | {"noise": state.noise.astype(jnp.int32)},
    ],
)
def test_a_flattened_or_cast_state_is_refused(trained, form):
    for read in ss.plain_state, lambda state: ss.master_weights(trained[0], state):
        with pytest.raises(ss.DriftError, match=r"structure of tx.init\(params\)"):
            read(form(trained[1]))


def test_swapped_or_ambiguous_arguments_are_refused(trained):
    params, state = trained
    for other in state, through_flax(state, None), optax.adam(0.1).init(params):
        with pytest.raises(TypeError, match=r"master_weights\(params, state\)"):
            ss.master_weights(other, params)
    with pytest.raises(ValueError, match=r"two residuals for params\['layers'\]\[0\]"):
        ss.master_weights(params, [state, state])
