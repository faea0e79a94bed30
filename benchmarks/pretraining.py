"""Trains a small transformer from scratch with float32 and with narrow storage, on several seeds.

    python benchmarks/pretraining.py [--seeds 6] [--steps 1500]

It is a byte-level language model of the prose in Python's built-in help. For each seed, every
setting starts from the same weights and takes the same batches.
"""

import argparse
import functools
import pydoc_data.topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stable_state as ss

f32 = jnp.float32
bf16 = jnp.bfloat16
LAYERS = 2
WIDTH = 64
HEADS = 4
LENGTH = 32
BATCH = 16
HELD_OUT = 1024
SETTINGS = {
    "float32": (f32, {}),
    "bf16": (bf16, {"state_dtype": bf16}),
    "8bit": (bf16, {"state_dtype": "8bit"}),
}


def windows():
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    data = np.frombuffer(text.encode(), np.uint8).astype(np.int32)
    rows = data[: len(data) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    rows = np.random.default_rng(0).permutation(rows)
    return rows[HELD_OUT:], rows[:HELD_OUT]


def initial_weights(key):
    block = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH)}
    block |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    shapes = {"bytes": (256, WIDTH), "positions": (LENGTH, WIDTH), "head": (WIDTH, 256)}
    shapes |= {name: (LAYERS, *shape) for name, shape in block.items()}
    keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
    # They are rounded to bfloat16, so that every setting can start from exactly these values.
    return {k: (0.05 * jax.random.normal(keys[k], v)).astype(bf16) for k, v in shapes.items()}


def loss(params, rows):
    w = optax.tree_utils.tree_cast(params, f32)
    x = w["bytes"][rows[:, :-1]] + w["positions"]
    for i in range(LAYERS):
        qkv = (jax.nn.standardize(x) @ w["qkv"][i]).reshape(*x.shape[:2], 3, HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ w["out"][i]
        x += jax.nn.relu(jax.nn.standardize(x) @ w["up"][i]) @ w["down"][i]
    logits = jax.nn.standardize(x) @ w["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


@functools.partial(jax.jit, static_argnums=(0, 1))
def held_out_loss(name, steps, params, batches, held_out):
    dtype, options = SETTINGS[name]
    schedule = optax.warmup_cosine_decay_schedule(0, 5e-3, steps // 10, steps, 5e-4)
    tx = ss.stabilize(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule)), **options)

    def step(carry, rows):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params, rows), state, params)
        return (optax.apply_updates(params, updates), state), None

    params = optax.tree_utils.tree_cast(params, dtype)
    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), batches)
    return loss(params, held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--steps", type=int, default=1500)
    args = parser.parse_args()
    training, held_out = windows()
    losses = {name: [] for name in SETTINGS}
    for seed in range(args.seeds):
        batches = np.random.default_rng(seed).choice(training, (args.steps, BATCH))
        params = initial_weights(jax.random.key(seed))
        for name, runs in losses.items():
            runs.append(float(held_out_loss(name, args.steps, params, batches, held_out)))
            print(f"seed {seed}   {name:8} {runs[-1]:.4f}", flush=True)
    for name, runs in losses.items():
        excess = 100 * (np.array(runs) / losses["float32"] - 1)
        print(
            f"{name:8} mean held-out loss {np.mean(runs):.4f}, {excess.mean():+.2f}% against "
            f"float32 (single seeds: {excess.min():+.2f}% to {excess.max():+.2f}%)"
        )


if __name__ == "__main__":
    main()
