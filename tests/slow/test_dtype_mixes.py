"""Every optimizer under every mix of dtypes."""

import jax
import jax.numpy as jnp
import pytest
from catalogue import OPTIMIZERS, RATE, parameters, step_of
from support import (
    INT8,
    PROTECTED,
    STOCHASTIC,
    bf16,
    distance_to_two,
    enable_x64,
    f16,
    f32,
    f64,
    narrow_state,
    types,
)

import stable_state as ss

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
SETTINGS = {"default": {}, "f32": {"state_dtype": f32}, "bf16": {"state_dtype": bf16}}
SETTINGS |= {"stochastic": STOCHASTIC, "int8": INT8}
SETTINGS |= {
    n: PROTECTED[n] for n in ("float32-compensated", "8bit-stochastic", "8bit-compensated")
}


@narrow_state
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_is_stable(name, setting):
    # Once state is promoted, the other mixes differ only in what `f32` has already shown.
    for mix in MIXES if setting in ("default", "f32", "stochastic") else MIXES[1::4]:
        param_dtype, grad_dtype, loss_dtype, rate_dtype = mix
        if param_dtype == f16 and setting == "default":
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
