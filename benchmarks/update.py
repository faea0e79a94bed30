"""Times one AdamW update with nothing else in the step, beside the peers that are installed.

`device.py` runs this. The peers are flashoptim-jax, and on a GPU PyTorch, FlashOptim and
bitsandbytes.
"""

import functools
import importlib
import importlib.util
import math
import statistics
import time

import jax
import jax.numpy as jnp
import optax

import stable_state as ss

RATE = 1e-5
OPTIONS = {
    "no options": {},
    "bf16 state": {"state_dtype": jnp.bfloat16},
    "8-bit state": {"state_dtype": "8bit"},
    "8-bit state, compensated": {"state_dtype": "8bit", "weights": "compensated"},
}
# The module that each needs, its class there, the dtype of the weights, and its options.
TORCH_PEERS = {
    "PyTorch, fused, float32": ("torch", "optim.AdamW", "float32", {"fused": True}),
    "FlashOptim": ("flashoptim", "FlashAdamW", "bfloat16", {"master_weight_bits": None}),
    "FlashOptim, with residuals": ("flashoptim", "FlashAdamW", "bfloat16", {}),
    "bitsandbytes": ("bitsandbytes", "optim.AdamW8bit", "bfloat16", {}),
}


def transformer_shapes(layers, width):
    matrices = [(width, width)] * 4 + [(width, 4 * width)] * 2 + [(4 * width, width)]
    return (matrices + [(width,)] * 2) * layers


def seconds_per_step(advance, wait):
    """Steps are queued ten at a time, so that the device never waits for Python."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(10):
            advance()
        wait()
        times.append((time.perf_counter() - start) / 10)
    return statistics.median(times[1:])  # The first includes the compile.


def in_jax(init, step, dtype, shapes):
    def drawn(seed, scale):
        keys = jax.random.split(jax.random.key(seed), len(shapes))
        return [scale * jax.random.normal(k, s, dtype) for k, s in zip(keys, shapes, strict=True)]

    params, grads = drawn(0, 0.02), drawn(1, 1e-3)
    carry = [params, init(params)]
    step = jax.jit(step, donate_argnums=(0, 1))

    def advance():
        carry[:] = step(*carry, grads)

    return seconds_per_step(advance, lambda: jax.block_until_ready(carry))


def in_optax(tx, dtype, shapes):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return in_jax(tx.init, step, dtype, shapes)


def in_flashoptim_jax(shapes):
    has_kernels = jax.default_backend() == "gpu"
    peer = importlib.import_module("flashoptim_jax").flash_adamw(RATE, fused=has_kernels)
    return in_jax(peer.init, peer.step, jnp.bfloat16, shapes)


def in_torch(module, name, dtype, options, shapes):
    torch = importlib.import_module("torch")
    drawn = functools.partial(torch.randn, device="cuda", dtype=getattr(torch, dtype))
    params = [torch.nn.Parameter(0.02 * drawn(shape)) for shape in shapes]
    for param in params:
        param.grad = 1e-3 * drawn(param.shape)
    kind = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    return seconds_per_step(kind(params, RATE, **options).step, torch.cuda.synchronize)


def rivals():
    """Returns a function of the shapes for each row. The first is the baseline."""
    adamw = optax.adamw(RATE)
    found = {"bare optax, float32": functools.partial(in_optax, adamw, jnp.float32)}
    for name, options in OPTIONS.items():
        found[name] = functools.partial(in_optax, ss.stabilize(adamw, **options), jnp.bfloat16)
    if importlib.util.find_spec("flashoptim_jax"):
        found["flashoptim-jax"] = in_flashoptim_jax
    for name, peer in TORCH_PEERS.items():
        if jax.default_backend() == "gpu" and importlib.util.find_spec(peer[0]):
            found[name] = functools.partial(in_torch, *peer)
    return found


def print_times(shapes):
    print(
        f"\nOne AdamW update of {sum(map(math.prod, shapes)):,} parameters in {len(shapes)} leaves"
    )
    baseline = None
    for name, measure in rivals().items():
        seconds = measure(shapes)
        baseline = baseline or seconds
        print(f"{name:30}{seconds * 1e3:9.2f} ms{seconds / baseline:7.2f}x", flush=True)
