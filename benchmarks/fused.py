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
TRACING_HEADER = ["Layers", "Tracing 30 leaves", "Growth for 10 times as many"]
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


def tracing(count, is_scanned):
    """Traces a clipped step whose model has this many leaves."""
    tx = OPTIMIZERS["AdamW, with global clipping"]

    def through(x, weights):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x, None

    def model_loss(params, x):
        return (jax.lax.scan(through, x, params) if is_scanned else through(x, params))[0].sum()

    def step(params, state, x):
        updates, state = tx.update(jax.grad(model_loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    params = [jax.ShapeDtypeStruct((8, 64, 64) if is_scanned else (64, 64), jnp.float32)] * count
    arguments = params, jax.eval_shape(tx.init, params), jnp.ones(64)
    return lambda: lambda: jax.make_jaxpr(ss.fuse_backward(step))(*arguments) and None


def tracing_rows():
    for name, is_scanned in ("Scanned", True), ("In a Python loop", False):
        yield [name, *race([tracing(30, is_scanned), tracing(300, is_scanned)], rounds=3)]


def rows():
    for name, optimizer in OPTIMIZERS.items():
        rivals = [rival(optimizer, lambda step: step), rival(optimizer, ss.fuse_backward)]
        yield [name, *race(rivals, rounds=9)]
