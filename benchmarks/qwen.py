"""Does Qwen3 train on one GPU in Tunix's `PeftTrainer`? Asks XLA's compiler, and needs no GPU.

    pip install ".[h100]" google-tunix
    python benchmarks/qwen.py                           # Qwen3-14B, in under an hour
    python benchmarks/qwen.py --layers 10 --only fused --table
    XLA_FLAGS=--xla_disable_hlo_passes=rematerialization python benchmarks/qwen.py --only 32b

The model, the loss and the step are Tunix's own, with clipped AdamW on sequences of 2,048 tokens.
Each layer is rematerialized, and the arithmetic is in bfloat16. Nothing is run, so these are plans.
"""

import argparse
import dataclasses
import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tunix.models.qwen3 import model as qwen
from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

import stable_state as ss

TOKENS = 2048
CLIPPED_ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))
EIGHT_BIT = ss.stabilize(CLIPPED_ADAMW, state_dtype="8bit")


class Fusing:
    def jit_train_and_eval_step(self, skip_jit=False, cache_nnx_graph=False):
        is_new = self._jitted_train_step_fn is None
        train_step, eval_step = super().jit_train_and_eval_step(skip_jit, cache_nnx_graph)
        if is_new and not skip_jit:
            step = nnx.jit(ss.fuse_backward(self.create_train_step_fn()), donate_argnums=(0, 1))
            bind = nnx.cached_partial if cache_nnx_graph else functools.partial
            train_step = functools.partial(bind(step, self.model, self.optimizer))
            self._jitted_train_step_fn = train_step
        return train_step, eval_step


class FusedTrainer(Fusing, PeftTrainer):
    pass


class Setting(NamedTuple):
    tx: optax.GradientTransformation = EIGHT_BIT
    trainer: type = FusedTrainer
    weights: type = jnp.bfloat16
    model: qwen.ModelConfig = qwen.ModelConfig.qwen3_14b()
    sequences: int = 4
    is_offloaded: bool = False
    accumulation: int | None = None


SETTINGS = {
    "float32": Setting(CLIPPED_ADAMW, PeftTrainer, jnp.float32),
    "8bit": Setting(trainer=PeftTrainer),
    "fused": Setting(),
}
ACCUMULATING = ss.stabilize(
    optax.MultiSteps(CLIPPED_ADAMW, 4), state_dtype="8bit", store={"acc_grads": jnp.bfloat16}
)
# Each is a variation of "fused". They run only if they are named.
VARIATIONS = {
    "unclipped": Setting(ss.stabilize(optax.adamw(1e-5), state_dtype="8bit")),
    "one-sequence": Setting(sequences=1),
    "accumulating": Setting(ACCUMULATING, sequences=1),
    "trainer-accumulating": Setting(sequences=1, accumulation=4),
    "offloaded": Setting(is_offloaded=True),
    "32b": Setting(model=qwen.ModelConfig.qwen3_32b(), sequences=2, is_offloaded=True),
}


def create(setting, **sizes):
    """Returns the trainer. `sizes` overrides fields of the model's configuration."""
    fields = {
        "dtype": jnp.bfloat16,
        "param_dtype": setting.weights,
        "remat_config": qwen.RematConfig.DECODER,
    }
    model = qwen.Qwen3(dataclasses.replace(setting.model, **fields | sizes), rngs=nnx.Rngs(0))
    config = TrainingConfig(
        eval_every_n_steps=100, gradient_accumulation_steps=setting.accumulation
    )
    return setting.trainer(model, setting.tx, config)


def batch_of(tokens):
    """Returns the arguments of the trainer's default loss."""
    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return {
        "input_tokens": tokens,
        "input_mask": jnp.ones(tokens.shape, bool),
        "positions": positions,
        "attention_mask": positions[:, :, None] >= positions[:, None, :],
    }


def on_host(x):
    mesh = Mesh(jax.devices()[:1], ("gpus",))
    kind = "pinned_host" if x.ndim > 1 else "device"
    return x.update(sharding=NamedSharding(mesh, PartitionSpec(), memory_kind=kind))


def plan(setting, card="H100", **sizes):
    trainers = []

    def objects():
        trainers.append(create(setting, **sizes))
        return trainers[0].model, trainers[0].optimizer

    model, optimizer = nnx.eval_shape(objects)
    (trainer,) = trainers
    trainer.model = model
    trainer.optimizer = jax.tree.map(on_host, optimizer) if setting.is_offloaded else optimizer
    step, _ = trainer.jit_train_and_eval_step()
    tokens = jax.ShapeDtypeStruct((setting.sequences, TOKENS), jnp.int32)
    return ss.memory(step, jax.eval_shape(batch_of, tokens), on=card)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, help="cut the model to this many layers")
    parser.add_argument("--on", choices=["A100", "H100", "H200"], default="H100")
    parser.add_argument("--only", nargs="+", choices=SETTINGS | VARIATIONS, default=list(SETTINGS))
    parser.add_argument("--table", action="store_true", help="print each plan's whole table")
    args = parser.parse_args()
    if args.layers is not None and args.layers < 1:
        parser.error("--layers must be positive")
    sizes = {} if args.layers is None else {"num_layers": args.layers}
    for name in args.only:
        start = time.process_time()
        memory = plan((SETTINGS | VARIATIONS)[name], args.on, **sizes)
        print(
            f"{name:22}peak {memory.peak / 1e9:6.2f} GB"
            f"   temporaries {memory.temporary / 1e9:5.2f} GB   host {memory.host / 1e9:5.2f} GB"
            f"   compiled in {time.process_time() - start:4.0f} s of CPU",
            flush=True,
        )
        if args.table:
            print(memory, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
