"""Fine-tunes DistilGPT2 on Python's own source, in float32 and with bfloat16 weights.

    python examples/finetune.py [--steps 160] [--plot finetune.png] [--only NAME ...]

Every run takes the same batches, with clipping, a schedule and donation. The model (350 MB)
is downloaded on first use.
"""

import argparse
import inspect
import itertools
import time
import typing

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import stable_state as ss

BATCH = 2
LENGTH = 64
HELD_OUT = 12
RATE = 1e-5
CHECKS = 8
bf16 = jnp.bfloat16

# The options of `stabilize`. Every run but the first has bfloat16 weights.
SETTINGS = {
    "float32": {},
    "unprotected": {"state_dtype": jnp.float32, "weights": "nearest"},
    "default": {},
    "bf16-state": {"state_dtype": bf16},
    "8bit": {"state_dtype": "8bit"},
    "8bit-fused": {"state_dtype": "8bit"},
    "8bit-compensated": {"state_dtype": "8bit", "weights": "compensated"},
}


class Run(typing.NamedTuple):
    losses: dict[int, float]  # held out, by step
    kept: int  # bytes of weights and state
    peak: int  # bytes of the whole step, with gradients and activations


def windows():
    """Shuffled runs of tokens: those to train on, and those held out."""
    source = "".join(map(inspect.getsource, (argparse, inspect, typing)))
    text = " ".join(source.split())  # Otherwise most tokens would be indentation.
    tokens = np.array(gpt2.tokenizer().encode(text).ids, np.int32)
    rows = tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    rows = np.random.default_rng(0).permutation(rows)
    return rows[HELD_OUT:], rows[:HELD_OUT]


def loss(params, rows):
    logits = gpt2.logits(params, rows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


def finetune(name, steps, training, held_out):
    dtype = jnp.float32 if name == "float32" else bf16
    schedule = optax.warmup_cosine_decay_schedule(RATE / 10, RATE, steps // 10, steps, RATE / 10)
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    tx = ss.stabilize(adamw, **SETTINGS[name])

    def step(params, state, rows):
        updates, state = tx.update(jax.grad(loss)(params, rows), state, params)
        return optax.apply_updates(params, updates), state

    @jax.jit
    def held_out_loss(params, state):
        """The loss of the weights that would be exported, with any residuals rounded in."""
        return loss(ss.master_weights(params, state, dtype, key=jax.random.key(0)), held_out)

    if name.endswith("fused"):
        step = ss.fuse_backward(step)
    params = gpt2.pretrained(dtype)
    state = tx.init(params)
    batches = np.resize(training, (steps, BATCH, LENGTH + 1))
    step = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, batches[0]).compile()
    kept = sum(leaf.nbytes for leaf in jax.tree.leaves((params, state)))

    losses = {0: float(held_out_loss(params, state))}
    start = time.monotonic()
    for number, rows in enumerate(batches, 1):
        params, state = step(params, state, rows)
        if number % max(1, steps // CHECKS) == 0 or number == steps:
            losses[number] = float(held_out_loss(params, state))
            progress = f"step {number}/{steps}   {time.monotonic() - start:4.0f} s"
            print(f"{name:17} {progress}   held-out loss {losses[number]:.4f}", flush=True)
    return Run(losses, kept, kept + step.memory_analysis().temp_size_in_bytes)


def plot(runs, path):
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    curves, bars = figure.subplots(1, 2)
    for (name, run), style in zip(runs.items(), itertools.cycle(("-", "--", "-.", ":"))):
        (line,) = curves.plot(*zip(*run.losses.items(), strict=True), style, label=name, lw=2.2)
        bars.bar_label(
            bars.barh(name, run.peak / 2**20, color=line.get_color(), alpha=0.4), fmt=" %.0f"
        )
        kept = bars.barh(name, run.kept / 2**20, color=line.get_color())
        bars.bar_label(kept, fmt="%.0f", label_type="center", color="white")
    curves.set(title="Held-out loss (all but float32 have bf16 weights)", xlabel="step")
    curves.legend(loc="center right", bbox_to_anchor=(1, 0.58), fontsize="small")
    bars.set(title="Peak memory of a step (dark: weights and state)", xlabel="MiB")
    bars.margins(x=0.12)
    bars.invert_yaxis()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--plot", default="finetune.png")
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2")

    data = windows()
    runs = {name: finetune(name, arguments.steps, *data) for name in arguments.only}
    for name, (losses, kept, peak) in runs.items():
        print(
            f"{name:17} loss {losses[0]:.4f} -> {losses[arguments.steps]:.4f}   "
            f"weights and state {kept / 2**20:4.0f} MiB   peak {peak / 2**20:4.0f} MiB"
        )
    plot(runs, arguments.plot)
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    main()
