"""Plans Qwen3 for one GPU in Tunix's `PeftTrainer`, with no GPU, or trains it on a real one.

    pip install ".[h100]" google-tunix
    python benchmarks/qwen.py                           # plans Qwen3-14B, in under an hour
    python benchmarks/qwen.py --layers 10 --only fused --table
    XLA_FLAGS=--xla_disable_hlo_passes=rematerialization python benchmarks/qwen.py --only 32b
    XLA_CLIENT_MEM_FRACTION=0.86 python benchmarks/qwen.py --only fused --train 8

The model, the loss and the step are Tunix's own, with clipped AdamW on sequences of 2,048 tokens.
Each layer is rematerialized, and the arithmetic is in bfloat16. Training starts from random
weights, and repeats one batch.
"""

import argparse
import dataclasses
import functools
import inspect
import statistics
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
BOUND = "model", "optimizer", "grad_accumulator"  # what a trainer binds to its step
CLIPPED_ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))
EIGHT_BIT = ss.stabilize(CLIPPED_ADAMW, state_dtype="8bit")


class Fusing:
    def jit_train_and_eval_step(self, skip_jit=False, cache_nnx_graph=False):
        is_new = self._jitted_train_step_fn is None
        train_step, eval_step = super().jit_train_and_eval_step(skip_jit, cache_nnx_graph=False)
        if is_new and not skip_jit:
            bound = train_step.args  # the model, the optimizer, and what else this Tunix binds
            fused = ss.fuse_backward(self.create_train_step_fn())
            step = nnx.jit(fused, donate_argnums=range(len(bound)))
            bind = nnx.cached_partial if cache_nnx_graph else functools.partial
            train_step = self._jitted_train_step_fn = functools.partial(bind(step, *bound))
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
CLIPPED_BY_LEAF = optax.chain(
    optax.stateless_with_tree_map(lambda g, _: g / jnp.maximum(optax.tree.norm(g), 1.0)),
    optax.adamw(1e-5),
)
# Each is a variation of "fused". They run only if they are named.
VARIATIONS = {
    "unclipped": Setting(ss.stabilize(optax.adamw(1e-5), state_dtype="8bit")),
    "clipped-by-leaf": Setting(ss.stabilize(CLIPPED_BY_LEAF, state_dtype="8bit")),
    "one-sequence": Setting(sequences=1),
    "accumulating": Setting(ACCUMULATING, sequences=1),
    "trainer-accumulating": Setting(sequences=1, accumulation=4),
    "offloaded": Setting(is_offloaded=True),
    "32b": Setting(model=qwen.ModelConfig.qwen3_32b(), sequences=2, is_offloaded=True),
}


def create(setting, start=lambda model: None, **sizes):
    """Returns the trainer. `sizes` overrides fields of the model's configuration."""
    fields = {
        "dtype": jnp.bfloat16,
        "param_dtype": setting.weights,
        "remat_config": qwen.RematConfig.DECODER,
    }
    model = qwen.Qwen3(dataclasses.replace(setting.model, **fields | sizes), rngs=nnx.Rngs(0))
    start(model)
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


def step_of(trainer):
    """Returns the trainer's jitted step, as a function of the batch alone."""
    step, _ = trainer.jit_train_and_eval_step()
    if "is_update_step" in inspect.signature(trainer.create_train_step_fn()).parameters:
        return functools.partial(step, is_update_step=jnp.array(True))  # from Tunix 0.1.8 on
    return step


def on_host(x):
    mesh = Mesh(jax.devices()[:1], ("gpus",))
    kind = "pinned_host" if x.ndim > 1 else "device"
    return x.update(sharding=NamedSharding(mesh, PartitionSpec(), memory_kind=kind))


def plan(setting, card="H100", **sizes):
    trainers = []

    def objects():
        trainers.append(create(setting, **sizes))
        return {name: x for name, x in vars(trainers[0]).items() if name in BOUND}

    abstract = nnx.eval_shape(objects)
    (trainer,) = trainers
    vars(trainer).update(abstract)
    if setting.is_offloaded:
        trainer.optimizer = jax.tree.map(on_host, trainer.optimizer)
    tokens = jax.ShapeDtypeStruct((setting.sequences, TOKENS), jnp.int32)
    return ss.memory(step_of(trainer), jax.eval_shape(batch_of, tokens), on=card)


def randomize(model):
    """Tunix's own initial values only hold the place of a checkpoint, and do not train."""
    draw = jax.jit(jax.nn.initializers.normal(0.02), static_argnums=(1, 2))
    for seed, (_, w) in enumerate(nnx.to_flat_state(nnx.state(model, nnx.Param))):
        w[...] = (
            draw(jax.random.key(seed), w.shape, w.dtype) if w.ndim > 1 else jnp.ones_like(w[...])
        )


def train(setting, steps, length=TOKENS, **sizes):
    """Trains on the device that JAX finds, prints what that costs, and returns the losses."""
    start = time.perf_counter()
    step = step_of(create(setting, randomize, **sizes))
    print(f"The model and the trainer were made in {time.perf_counter() - start:.0f} s.")
    vocabulary = sizes.get("vocab_size", setting.model.vocab_size)
    tokens = jax.random.randint(jax.random.key(0), (setting.sequences, length), 0, vocabulary)
    batch = batch_of(tokens)
    losses, times = [], []
    for number in range(1, steps + 1):
        start = time.perf_counter()
        losses.append(float(step(batch)[0]))
        times.append(time.perf_counter() - start)
        print(f"step {number}   loss {losses[-1]:7.3f}   {times[-1]:7.2f} s", flush=True)
    print(
        f"After the first step: {tokens.size / statistics.median(times[1:]):,.0f} tokens a second."
    )
    if used := jax.devices()[0].memory_stats():
        peak, limit = used["peak_bytes_in_use"] / 1e9, used["bytes_limit"] / 1e9
        print(f"The peak was {peak:.2f} GB, of {limit:.2f} GB.")
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, help="cut the model to this many layers")
    parser.add_argument("--on", choices=["A100", "H100", "H200"], default="H100")
    parser.add_argument("--only", nargs="+", choices=SETTINGS | VARIATIONS, default=list(SETTINGS))
    parser.add_argument("--table", action="store_true", help="print each plan's whole table")
    parser.add_argument("--train", type=int, metavar="STEPS", help="train, in place of planning")
    args = parser.parse_args()
    if args.layers is not None and args.layers < 1:
        parser.error("--layers must be positive")
    sizes = {} if args.layers is None else {"num_layers": args.layers}
    if args.train is not None:
        setting = (SETTINGS | VARIATIONS)[args.only[0]]
        # A device's peak cannot be reset, so each setting needs a process of its own.
        if args.train < 2 or len(args.only) > 1:
            parser.error("--train needs at least 2 steps, and --only with one setting")
        if setting.is_offloaded or setting.accumulation:
            parser.error(f"{args.only[0]} can only be planned")
        train(setting, args.train, **sizes)
        return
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
