"""Narrow state and protected weights, beside float32 Adam and flashoptim-jax's CPU path."""

import subprocess
import sys
import time
from functools import partial

import flashoptim_jax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from measures import apply, with_astype
from timing import race

import stable_state as ss

f32 = jnp.float32
bf16 = jnp.bfloat16
ADAM = optax.adam(1e-3)
LARGE = 16, (1024, 1024)


def _optax(tx, state_like=None):
    init = (
        tx.init
        if state_like is None
        else lambda p: tx.init(optax.tree_utils.tree_cast(p, state_like))
    )
    return init, apply(tx)


def _stable(**options):
    return _optax(ss.stabilize(ADAM, **options))


# The weights' dtype, then `init` and `step(params, state, grads)`. The first is the baseline.
SETTINGS = {
    "float32, bare": (f32, *_optax(ADAM)),
    "float32 weights, nearest bf16 state by `astype`": (f32, *_optax(with_astype(ADAM), bf16)),
    "float32 weights, bf16 state": (f32, *_stable(state_dtype=bf16)),
    "No options": (bf16, *_stable()),
    "bf16 state": (bf16, *_stable(state_dtype=bf16)),
    '`"8bit"` state': (bf16, *_stable(state_dtype="8bit")),
    '`"8bit"` state, compensated weights': (
        bf16,
        *_stable(state_dtype="8bit", weights="compensated"),
    ),
    "flashoptim-jax, `fused=False`": (bf16, *flashoptim_jax.flash_adam(1e-3, fused=False)),
}
HEADER = ["Setting", "Step time", "Kept bytes", "Temporary bytes", "Compile time", "Peak of `init`"]


def random_leaves(count, shape, dtype):
    rng = np.random.default_rng(0)
    return {f"leaf{i}": jnp.asarray(rng.standard_normal(shape, f32), dtype) for i in range(count)}


def compiled_step(name, count, shape):
    """The donating step, its arguments, and the seconds it took to trace and compile."""
    dtype, init, step = SETTINGS[name]
    params, grads = (random_leaves(count, shape, dtype) for _ in range(2))
    carry = [params, init(params)]
    start = time.perf_counter()
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*carry, grads).compile()
    return compiled, carry, grads, time.perf_counter() - start


def init_peak(name):
    """How far an eager `init` raises Linux's resident memory, over the size of the state."""

    def kilobytes(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field))

    dtype, init, _ = SETTINGS[name]
    jax.block_until_ready(init(random_leaves(2, (64, 64), dtype)))  # loads the compiler
    params = jax.block_until_ready({i: jnp.full((4096, 4096), i, dtype) for i in range(8)})
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = kilobytes("VmRSS")
    state = jax.block_until_ready(init(params))
    return 1024 * (kilobytes("VmHWM") - before) / nbytes(state)


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def rows():
    def advance(step, carry, grads, _):
        carry[:] = step(*carry, grads)
        return carry

    steps = [compiled_step(name, *LARGE) for name in SETTINGS]
    times = race([lambda s=s: partial(advance, *s) for s in steps], rounds=15, repeats=3)
    size = LARGE[0] * np.prod(LARGE[1])
    compiles = []
    for name, (step, carry, _, _), step_time in zip(SETTINGS, steps, times, strict=True):
        compiles.append(compiled_step(name, 100, (256, 256))[3])
        # In a process of its own, so that no freed memory is at hand.
        peak = subprocess.run([sys.executable, __file__, name], stdout=subprocess.PIPE, check=True)
        yield [
            name,
            step_time,
            f"{nbytes(carry) / size:.2f}",
            f"{step.memory_analysis().temp_size_in_bytes / size:.2f}",
            f"{compiles[-1] / compiles[0]:.1f}x" if compiles[1:] else f"{compiles[0]:.2f} s",
            f"{float(peak.stdout):.2f}x",
        ]


if __name__ == "__main__":
    print(init_peak(sys.argv[1]))
