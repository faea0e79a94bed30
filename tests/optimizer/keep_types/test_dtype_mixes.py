"""Every optimizer under every mix of dtypes."""

import jax
import jax.numpy as jnp
import pytest
from catalogue import OPTIMIZERS, RATE, parameters, step_of
from support import (
    PROTECTED,
    bf16,
    distance_to_two,
    enable_x64,
    f16,
    f32,
    f64,
    types,
)

import stable_state as ss

pytestmark = pytest.mark.slow

# Parameters, gradients, loss and learning rate.
MIXES = [
    (f32, bf16, bf16, None),
    (bf16, bf16, bf16, None),
    (bf16, bf16, f32, None),
    (bf16, bf16, bf16, f32),
    (bf16, f32, f32, None),
    (f16, f32, f32, None),
    (f64, f64, f64, None),
    (f32, f32, f64, None),
    (f32, f64, f64, None),
    (f32, f32, f32, f64),
]
SETTINGS = {
    "default": {},
    "unprotected": {"weights": "nearest"},
    "bf16": {"state_dtype": bf16},
    "8bit": PROTECTED["8bit-compensated"],
}


@pytest.mark.filterwarnings("ignore:this optimizer measures how far")  # of 8-bit residuals
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_is_stable(name, setting):
    # Narrow state is decoded to float32, so its other mixes show nothing that the default does not.
    mixes = MIXES if setting in ("default", "unprotected") else MIXES[1::4]
    for mix in mixes:
        param_dtype, grad_dtype, loss_dtype, rate_dtype = mix
        if param_dtype == f16 and setting == "unprotected":
            continue  # optax refuses `eps` in float16
        with enable_x64(f64 in mix):
            rate = RATE if rate_dtype is None else jnp.asarray(RATE, rate_dtype)
            tx = ss.stabilize(OPTIMIZERS[name](rate), **SETTINGS[setting])
            loss = lambda p, dtype=loss_dtype: distance_to_two(p).astype(dtype)
            params = parameters(param_dtype)
            start = params, jax.eval_shape(tx.init, params)
            end = jax.eval_shape(step_of(name, tx, loss, grad_dtype), start)
            assert types(end) == types(start), mix


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_float64_state(name, x64):
    tx, params = ss.stabilize(OPTIMIZERS[name](RATE), state_dtype=f64), parameters(f32)
    start = params, jax.eval_shape(tx.init, params)
    assert types(jax.eval_shape(step_of(name, tx, distance_to_two, f32), start)) == types(start)
    assert f32 not in [leaf.dtype for leaf in jax.tree.leaves(start[1])]
