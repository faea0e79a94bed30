"""Does Tunix's own Qwen3-14B, unchanged, train on one GPU? Asks XLA's compiler, and needs no GPU.

    pip install ".[h100]" google-tunix
    python benchmarks/qwen.py                           # every setting, in under an hour
    python benchmarks/qwen.py --layers 10 --only fused --table

The step is the usual one of Flax NNX, with clipped AdamW, on 4 sequences of 2,048 tokens. Each
layer is rematerialized, and the arithmetic is in bfloat16. Nothing is run, so these are plans.
"""

import argparse
import dataclasses
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tunix.models.qwen3 import model as qwen

import stable_state as ss

CLIPPED_ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))
EIGHT_BIT = ss.stabilize(CLIPPED_ADAMW, state_dtype="8bit")


class Setting(NamedTuple):
    tx: optax.GradientTransformation
    weights: type = jnp.bfloat16
    is_fused: bool = False
    sequences: int = 4
    is_offloaded: bool = False


SETTINGS = {
    "float32": Setting(CLIPPED_ADAMW, jnp.float32),
    "default": Setting(ss.stabilize(CLIPPED_ADAMW)),
    "bf16": Setting(ss.stabilize(CLIPPED_ADAMW, state_dtype=jnp.bfloat16)),
    "8bit": Setting(EIGHT_BIT),
    "fused": Setting(EIGHT_BIT, is_fused=True),
}
ACCUMULATING = ss.stabilize(
    optax.MultiSteps(CLIPPED_ADAMW, 4), state_dtype="8bit", store={"acc_grads": jnp.bfloat16}
)
# Each changes one thing in "fused". They run only if they are named.
REMEDIES = {
    "unclipped": Setting(ss.stabilize(optax.adamw(1e-5), state_dtype="8bit"), is_fused=True),
    "one-sequence": Setting(EIGHT_BIT, is_fused=True, sequences=1),
    "accumulating": Setting(ACCUMULATING, is_fused=True, sequences=1),
    "offloaded": Setting(EIGHT_BIT, is_fused=True, is_offloaded=True),
}


def loss(model, tokens):
    count, length = tokens[:, 1:].shape
    positions = jnp.tile(jnp.arange(length), (count, 1))
    is_visible = positions[:, :, None] >= positions[:, None, :]
    logits, _ = model(tokens[:, :-1], positions, None, is_visible)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def step(model, optimizer, tokens):
    value, grads = nnx.value_and_grad(loss)(model, tokens)
    optimizer.update(model, grads)
    return value


def create(setting, **sizes):
    """Returns the model and its optimizer. `sizes` overrides fields of its configuration."""
    config = dataclasses.replace(
        qwen.ModelConfig.qwen3_14b(),
        dtype=jnp.bfloat16,
        param_dtype=setting.weights,
        remat_config=qwen.RematConfig.DECODER,
    )
    model = qwen.Qwen3(dataclasses.replace(config, **sizes), rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, setting.tx, wrt=nnx.Param)


def jitted_step(setting):
    return nnx.jit(ss.fuse_backward(step) if setting.is_fused else step, donate_argnums=(0, 1))


def on_host(x):
    mesh = Mesh(jax.devices()[:1], ("gpus",))
    kind = "pinned_host" if x.ndim > 1 else "device"
    return x.update(sharding=NamedSharding(mesh, PartitionSpec(), memory_kind=kind))


def plan(setting, layers, card="H100"):
    model, optimizer = nnx.eval_shape(lambda: create(setting, num_layers=layers))
    if setting.is_offloaded:
        optimizer = jax.tree.map(on_host, optimizer)
    tokens = jax.ShapeDtypeStruct((setting.sequences, 2049), jnp.int32)
    return ss.memory(jitted_step(setting), model, optimizer, tokens, on=card)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=40)
    parser.add_argument("--on", choices=["A100", "H100", "H200"], default="H100")
    parser.add_argument("--only", nargs="+", choices=SETTINGS | REMEDIES, default=list(SETTINGS))
    parser.add_argument("--table", action="store_true", help="print each plan's whole table")
    args = parser.parse_args()
    if args.layers < 1:
        parser.error("--layers must be positive")
    for name in args.only:
        start = time.process_time()
        memory = plan((SETTINGS | REMEDIES)[name], args.layers, args.on)
        print(
            f"{name:14}peak {memory.peak / 1e9:6.2f} GB"
            f"   temporaries {memory.temporary / 1e9:5.2f} GB   host {memory.host / 1e9:5.2f} GB"
            f"   compiled in {time.process_time() - start:4.0f} s of CPU",
            flush=True,
        )
        if args.table:
            print(memory, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
