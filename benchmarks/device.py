"""Checks stable_state on the device that JAX finds, and prints what a training step costs there.

    python benchmarks/device.py

It needs only the library, and exits with 1 if a value is wrong. The timed model is large on a GPU
or TPU, where it takes up to 10 GB, and tiny on a CPU. The update alone is timed too, beside
the peers in `update.py` that are installed. For those in PyTorch to find room beside JAX, set
XLA_CLIENT_MEM_FRACTION=0.5.
"""

import statistics
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import update

import stable_state as ss

f32, bf16 = jnp.float32, jnp.bfloat16


class Setting(NamedTuple):
    """The options are those of `stabilize`."""

    options: dict
    weights: type = bf16
    is_fused: bool = False
    is_scanned: bool = False


class Size(NamedTuple):
    layers: int
    width: int
    tokens: int


EIGHT_BIT = {"state_dtype": "8bit"}
SETTINGS = {
    "float32 weights": Setting({}, f32),
    "bf16 weights": Setting({}),
    "bf16 state": Setting({"state_dtype": bf16}),
    "8-bit state": Setting(EIGHT_BIT),
    "8-bit state, compensated": Setting(EIGHT_BIT | {"weights": "compensated"}),
    "8-bit state, fused": Setting(EIGHT_BIT, is_fused=True),
    "8-bit state, fused, scanned": Setting(EIGHT_BIT, is_fused=True, is_scanned=True),
}
SMALL = Size(layers=4, width=64, tokens=8)
LARGE = Size(layers=12, width=2048, tokens=2048)
STEPS = 300
RATE = 2e-5  # Plain bf16 rounds most steps of this size away.
MOST_GAIN_ERROR = 0.1
MOST_STATE_ERROR = 0.25


def layer(x, weights):
    up, down = (weights[name].astype(x.dtype) for name in ("up", "down"))
    return x + jax.nn.gelu(x @ up) @ down


def loss(params, batch):
    x, target = batch
    if isinstance(params, list):
        for weights in params:
            x = jax.checkpoint(layer)(x, weights)
    else:
        x, _ = jax.lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w), None), x, params)
    return jnp.mean((x.astype(f32) - target) ** 2)


def training(setting, size, dtype):
    """Returns a function that creates the step's arguments, and the step."""
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE))
    tx = ss.stabilize(adamw, **setting.options)

    def random(seed, *shape):
        return jax.random.normal(jax.random.key(seed), shape, bf16)

    def create():
        up = (random(0, size.layers, size.width, 4 * size.width) / size.width**0.5).astype(bf16)
        down = (random(1, size.layers, 4 * size.width, size.width) / size.width).astype(bf16)
        params = {"up": up.astype(setting.weights), "down": down.astype(setting.weights)}
        if not setting.is_scanned:
            params = [{k: w[i] for k, w in params.items()} for i in range(size.layers)]
        x, target = random(2, 2, size.tokens, size.width).astype(dtype)
        return params, tx.init(params), (x, target)

    def step(params, state, batch):
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    step = ss.fuse_backward(step) if setting.is_fused else step
    return jax.jit(create), jax.jit(step, donate_argnums=(0, 1))


def trained(setting):
    """Returns how much the loss falls, and the size of Adam's two moments at the end."""
    create, step = training(setting, SMALL, f32)
    params, state, batch = create()
    before = loss(params, batch)
    for _ in range(STEPS):
        params, state = step(params, state, batch)
    adam = ss.plain_state(state)[1][0]
    moments = [sum(abs(x).sum() for x in jax.tree.leaves(tree)) for tree in (adam.mu, adam.nu)]
    return jnp.array([before - loss(ss.master_weights(params, state), batch), *moments])


def check_values():
    """Prints each setting's results as shares of float32's, and returns whether all are right."""
    print(f"\n{STEPS} steps of clipped AdamW, relative to float32 weights")
    print(f"{'':30}{'fall in loss':>14}{'first moment':>14}{'second moment':>15}")
    baseline, *results = (trained(setting) for setting in SETTINGS.values())
    verdicts = []
    for name, result in zip(list(SETTINGS)[1:], results, strict=True):
        gain, first, second = (result / baseline).tolist()
        errors = abs(first - 1), abs(second - 1)
        verdicts.append(
            abs(gain - 1) < MOST_GAIN_ERROR and all(error < MOST_STATE_ERROR for error in errors)
        )
        verdict = "right" if verdicts[-1] else "WRONG"
        print(f"{name:30}{gain:14.1%}{first:14.1%}{second:15.1%}   {verdict}", flush=True)
    return all(verdicts)


def measured(create, step):
    """Returns the median seconds of a step, and the device's peak so far if it reports one."""
    params, state, batch = create()
    times = []
    for _ in range(12):
        start = time.perf_counter()
        params, state = jax.block_until_ready(step(params, state, batch))
        times.append(time.perf_counter() - start)
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return statistics.median(times[2:]), peak


def print_costs(size):
    runs = {name: training(setting, size, bf16) for name, setting in SETTINGS.items()}
    plans = {
        name: ss.memory(step, *jax.eval_shape(create)).peak for name, (create, step) in runs.items()
    }
    # A device's peak cannot be reset, so the settings run from the smallest to the largest.
    costs = {name: measured(*runs[name]) for name in sorted(plans, key=plans.get)}
    count = 8 * size.layers * size.width**2
    print(f"\nOne step of {count:,} parameters on {size.tokens:,} tokens")
    print(f"{'':30}{'time':>12}{'ratio':>8}{'planned peak':>16}{'real peak':>16}")
    for name in SETTINGS:
        seconds, peak = costs[name]
        ratio = seconds / costs["float32 weights"][0]
        real = "not reported" if peak is None else f"{peak / 1e6:,.1f} MB"
        planned = f"{plans[name] / 1e6:,.1f} MB"
        print(f"{name:30}{seconds * 1e3:9.2f} ms{ratio:7.2f}x{planned:>16}{real:>16}")


def main():
    device = jax.devices()[0]
    print(f"{device.device_kind}, jax {jax.__version__}, optax {optax.__version__}")
    is_right = check_values()
    size = SMALL if device.platform == "cpu" else LARGE
    print_costs(size)
    update.print_times(update.transformer_shapes(size.layers // 2, size.width))
    return is_right


if __name__ == "__main__":
    sys.exit(not main())
