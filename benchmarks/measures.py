"""Each measure returns three cells: the baseline, the `astype` workaround, stable_state."""

import collections
import re
from functools import partial

import jax
import jax.numpy as jnp
import optax
from timing import race

import stable_state as ss

f32, bf16 = jnp.float32, jnp.bfloat16


def cast_back(new, old):
    return jax.tree.map(lambda a, b: a.astype(b.dtype), new, old)


def with_astype(tx):
    def update(grads, state, params=None, **extra):
        updates, new = tx.update(grads, state, params, **extra)
        return updates, cast_back(new, state)

    return optax.GradientTransformationExtraArgs(tx.init, update)


WRAPPERS = (lambda tx: tx, with_astype, ss.stabilize)


def each_wrapper(rival):
    return [partial(rival, wrap) for wrap in WRAPPERS]


def leaves(count, shape=(8,), dtype=f32):
    return {f"leaf{i}": jnp.full(shape, 1 + i % 7, dtype) for i in range(count)}


def apply(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def compiled_operations():
    def operations(wrap):
        tx, params = wrap(optax.adam(1e-3)), leaves(4)
        text = jax.jit(apply(tx)).lower(params, tx.init(params), params).compile().as_text()
        return collections.Counter(re.findall(r"= (\S+) ([\w-]+)\(", text))

    bare, *others = map(operations, WRAPPERS)
    return [f"{bare.total()} ops", *("same" if o == bare else f"{o.total()} ops" for o in others)]


def tracing(dtype, rate=1e-3):
    params = leaves(300, dtype=dtype)

    def rival(wrap):
        tx = wrap(optax.adam(rate))
        state = tx.init(params)
        return lambda: jax.make_jaxpr(lambda *args: tx.update(*args))(params, state, params)

    return race(each_wrapper(rival), rounds=15)


def eager_update(dtype):
    params = leaves(30, dtype=dtype)

    def rival(tx):
        state = tx.init(params)
        return lambda: tx.update(params, state, params)

    rivals = [partial(rival, wrap(optax.adam(1e-3))) for wrap in WRAPPERS]
    return race(rivals, rounds=60, repeats=10)


def eager_scan():
    init, xs = (jnp.zeros(8), jnp.zeros((), jnp.int32)), jnp.ones((16, 8))

    def body(carry, x):
        return (carry[0] + x, carry[1] + 1), x.sum()

    def body_with_astype(carry, x):
        new, y = body(carry, x)
        return cast_back(new, carry), y

    calls = (jax.lax.scan, body), (jax.lax.scan, body_with_astype), (ss.scan, body)
    rivals = [lambda call=call: partial(*call, init, xs) for call in calls]
    return race(rivals, rounds=60, repeats=100)


def first_lbfgs_steps():
    def loss(w):
        return jnp.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)

    def rival(wrap):
        tx, start = wrap(optax.lbfgs()), jnp.zeros(32)

        @jax.jit
        def step(w, state):
            value, grad = jax.value_and_grad(loss)(w)
            updates, state = tx.update(grad, state, w, value=value, grad=grad, value_fn=loss)
            return optax.apply_updates(w, updates), state

        return lambda: step(*step(*step(start, tx.init(start))))

    return race(each_wrapper(rival), rounds=9)


def narrow_adam(param_dtype):
    """Compiled, donating Adam steps with float32, `astype`d bf16 and stochastic bf16 state."""
    adam, grads = optax.adam(1e-3), leaves(16, (1024, 1024))
    stochastic = ss.stabilize(adam, state_dtype=bf16, rounding="stochastic", key=0)
    for tx, state_dtype in (adam, f32), (with_astype(adam), bf16), (stochastic, bf16):
        params = leaves(16, (1024, 1024), param_dtype)
        state = tx.init(leaves(16, (1024, 1024), state_dtype))
        step = jax.jit(apply(tx), donate_argnums=(0, 1)).lower(params, state, grads).compile()
        yield step, [params, state], grads


def narrow_adam_time(param_dtype):
    def advance(step, carry, grads):
        carry[:] = step(*carry, grads)
        return carry

    runs = [partial(advance, *setup) for setup in narrow_adam(param_dtype)]
    return race([lambda run=run: run for run in runs], rounds=25, repeats=3)


def narrow_adam_memory():
    baseline, *others = (
        sum(x.nbytes for x in jax.tree.leaves(state)) + step.memory_analysis().temp_size_in_bytes
        for step, (_, state), _ in narrow_adam(f32)
    )
    return [f"{baseline / 2**20:.0f} MiB", *(f"{size / baseline:.2f}x" for size in others)]


def layers(values):
    return [
        dict(zip("abcdefghij", values[i : i + 10], strict=True)) for i in range(0, len(values), 10)
    ]


def one_dict(values):
    return {f"leaf{i}": value for i, value in enumerate(values)}


def scaling(function, arrange=layers):
    """One leaf in ten has drifted."""
    same, copy, wide = jnp.ones(2, bf16), jnp.zeros(2, bf16), jnp.ones(2, f32)

    def rival(count):
        like, tree = (
            arrange([same] * count),
            arrange([copy if i % 10 else wide for i in range(count)]),
        )
        return lambda: len(function(tree, like))

    return race([lambda: rival(10_000), None, lambda: rival(100_000)], rounds=15)


ALL = {
    "Compiled step when nothing drifts": (compiled_operations, "same", "same"),
    "Tracing `update`, 300 leaves": (partial(tracing, f32), "1.15x", "1.02x"),
    "Tracing `update`, 300 bf16 leaves": (partial(tracing, bf16), "1.15x", "1.02x"),
    "Tracing `update`, 300 bf16 leaves, custom schedule": (
        partial(tracing, bf16, lambda step: 1e-3),
        "1.15x",
        "1.02x",
    ),
    "Eager `update`, 30 leaves": (partial(eager_update, f32), "1.15x", "1.02x"),
    "Eager `update`, 30 bf16 leaves": (partial(eager_update, bf16), "1.15x", "1.02x"),
    "Repeated eager `scan` call": (eager_scan, "1.25x", "1.05x"),
    "First three jitted L-BFGS steps": (first_lbfgs_steps, "0.6x", "0.5x"),
    "Adam step, stochastic bf16 state": (partial(narrow_adam_time, f32), "1.5x", "1.0x"),
    "Adam step, bf16 state and weights": (partial(narrow_adam_time, bf16), "1.5x", "1.0x"),
    "Memory of the Adam step": (narrow_adam_memory, "0.7x", "0.5x"),
    "`diff`, 100,000 leaves against 10,000": (partial(scaling, ss.diff), "12x", "10x"),
    "`diff`, the same in one flat dict": (partial(scaling, ss.diff, one_dict), "12x", "10x"),
    "`cast_like`, 100,000 leaves against 10,000": (partial(scaling, ss.cast_like), "12x", "10x"),
}
