import jax
import jax.numpy as jnp

import stable_state as ss

GB = 1e9


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def plan(step, *args, on="H100"):
    """The first argument is donated."""
    return ss.memory(jax.jit(step, donate_argnums=0), *args, on=on)
