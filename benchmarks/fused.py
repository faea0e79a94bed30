"""The time of a training step under `fuse_backward`, beside the same step unfused."""

import jax
import jax.numpy as jnp
import optax
from timing import race

import stable_state as ss

LAYERS = 8
WIDTH = 512
TOKENS = 1024
ADAMW = optax.adamw(1e-4)
OPTIMIZERS = {
    "AdamW": ADAMW,
    "AdamW, with each element clipped": optax.chain(optax.clip(1.0), ADAMW),
    "AdamW, with global clipping": optax.chain(optax.clip_by_global_norm(1.0), ADAMW),
}
HEADER = ["Optimizer", "Unfused", "Fused"]


def loss(params, x):
    def layer(x, weights):
        return x + jax.nn.gelu(x @ weights["up"]) @ weights["down"], None

    x, _ = jax.lax.scan(jax.checkpoint(layer), x, params)
    return jnp.mean(x**2)


def rival(optimizer, transform):
    tx = ss.stabilize(optimizer, state_dtype="8bit")

    def step(params, state, x):
        updates, state = tx.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    up = 0.02 * jax.random.normal(jax.random.key(0), (LAYERS, WIDTH, 4 * WIDTH), jnp.bfloat16)
    params = {"up": up, "down": up.mT}
    x = jax.random.normal(jax.random.key(1), (TOKENS, WIDTH))
    carry = [params, tx.init(params)]
    jitted = jax.jit(transform(step), donate_argnums=(0, 1))

    def advance():
        carry[:] = jitted(*carry, x)
        return carry

    return lambda: advance


def rows():
    for name, optimizer in OPTIMIZERS.items():
        rivals = [rival(optimizer, lambda step: step), rival(optimizer, ss.fuse_backward)]
        yield [name, *race(rivals, rounds=9)]
