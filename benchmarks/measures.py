"""The cost of keeping types, beside bare optax or `lax` and the `astype` workaround."""

import collections
import re
from functools import partial

import jax
import jax.numpy as jnp
import optax
from timing import race

import stable_state as ss

f32 = jnp.float32
bf16 = jnp.bfloat16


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
        tx = wrap(optax.adam(1e-3))
        params = leaves(4)
        text = jax.jit(apply(tx)).lower(params, tx.init(params), params).compile().as_text()
        return collections.Counter(re.findall(r"= (\S+) ([\w-]+)\(", text))

    bare, *others = map(operations, WRAPPERS)
    return [f"{bare.total()} ops", *("same" if o == bare else f"{o.total()} ops" for o in others)]


def tracing(dtype, *, compiling=False):
    params = leaves(300, dtype=dtype)

    def rival(wrap):
        tx = wrap(optax.adam(1e-3))
        arguments = (params, tx.init(params), params)
        update = jax.jit(lambda *a: tx.update(*a))
        if compiling:
            return lambda: bool(update.lower(*arguments).compile())
        return lambda: bool(update.trace(*arguments))

    return race(each_wrapper(rival), rounds=5 if compiling else 11)


def eager_update(dtype):
    params = leaves(30, dtype=dtype)

    def rival(tx):
        state = tx.init(params)
        return lambda: tx.update(params, state, params)

    rivals = [partial(rival, wrap(optax.adam(1e-3))) for wrap in WRAPPERS]
    return race(rivals, rounds=60, repeats=10)


def eager_scan():
    init = (jnp.zeros(8), jnp.zeros((), jnp.int32))
    xs = jnp.ones((16, 8))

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
        tx = wrap(optax.lbfgs())
        start = jnp.zeros(32)

        @jax.jit
        def step(w, state):
            value, grad = jax.value_and_grad(loss)(w)
            updates, state = tx.update(grad, state, w, value=value, grad=grad, value_fn=loss)
            return optax.apply_updates(w, updates), state

        return lambda: step(*step(*step(start, tx.init(start))))

    return race(each_wrapper(rival), rounds=9)


def watched_step():
    """A step of about a millisecond, that takes and returns 100 leaves."""
    params = leaves(100, (64, 64))
    step = jax.jit(lambda params: jax.tree.map(jnp.sin, params))
    rivals = [lambda f=f: lambda: jax.block_until_ready(f(params)) for f in (step, ss.watch(step))]
    return race([rivals[0], None, rivals[1]], rounds=100, repeats=30)


def passing_assertion():
    """The baseline traces the step, which is the least that any check of its types must do."""
    carry = leaves(100)

    def rival(check):
        return lambda: bool(check(lambda carry: jax.tree.map(jnp.sin, carry), carry))

    checks = jax.eval_shape, None, ss.testing.assert_carry_invariant
    return race([check and partial(rival, check) for check in checks], rounds=30)


def entering_stabilize_loops():
    """Entering and leaving an empty block, with Flax and all that it imports loaded."""
    import flax.linen
    import flax.nnx  # noqa: F401

    def block():
        with ss.stabilize_loops():
            pass

    return ["", "", *race([lambda: block], rounds=15)]


def layers(values):
    return [
        dict(zip("abcdefghij", values[i : i + 10], strict=True)) for i in range(0, len(values), 10)
    ]


def one_dict(values):
    return {f"leaf{i}": value for i, value in enumerate(values)}


def scaling(function, arrange=layers):
    """Times 10,000 and 100,000 leaves, of which one in ten has drifted."""
    same = jnp.ones(2, bf16)
    copy = jnp.zeros(2, bf16)
    wide = jnp.ones(2, f32)

    def rival(count):
        like = arrange([same] * count)
        tree = arrange([copy if i % 10 else wide for i in range(count)])
        return lambda: len(function(tree, like))

    return race([lambda: rival(10_000), lambda: rival(100_000)], rounds=15)


OVERHEAD = {
    "Compiled step when nothing drifts": compiled_operations,
    "Tracing `update`, 300 leaves": partial(tracing, f32),
    "Tracing `update`, 300 bf16 leaves": partial(tracing, bf16),
    "Tracing and compiling `update`, 300 bf16 leaves": partial(tracing, bf16, compiling=True),
    "Eager `update`, 30 leaves": partial(eager_update, f32),
    "Eager `update`, 30 bf16 leaves": partial(eager_update, bf16),
    "Repeated eager `scan` call": eager_scan,
    "A step of 100 leaves under `watch`": watched_step,
    "`assert_carry_invariant`, on a step of 100 leaves that passes": passing_assertion,
    "Entering `stabilize_loops`, with Flax loaded": entering_stabilize_loops,
    "First three jitted L-BFGS steps": first_lbfgs_steps,
}
GROWTH = {
    "`diff`": partial(scaling, ss.diff),
    "`diff`, on one flat dict": partial(scaling, ss.diff, one_dict),
    "`cast_like`": partial(scaling, ss.cast_like),
}
