"""Helpers that do not rely on the code under test."""

import contextlib
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

f16, bf16, f32, f64 = jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64
i8, i32 = jnp.int8, jnp.int32

STOCHASTIC = {"state_dtype": bf16, "rounding": "stochastic", "key": 0}
EIGHT_BIT = {"state_dtype": "8bit"}
# Every setting that protects half-precision weights.
PROTECTED = {
    f"{name}-{weights}": {"state_dtype": dtype, "weights": weights}
    for name, dtype in {"float32": f32, "bfloat16": bf16, "8bit": "8bit"}.items()
    for weights in ("stochastic", "compensated")
}
LINE_SEARCH = ("value", "grad", "value_fn")

enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
recent_jax = pytest.mark.skipif(jax.__version_info__ < (0, 9), reason="older JAX has no such type")
# State and weights are stored independently, so each format needs only one kind of weights.
_SAMPLE = ["float32-compensated", "bfloat16-stochastic", "8bit-stochastic", "8bit-compensated"]
SOME_PROTECTED = {name: PROTECTED[name] for name in _SAMPLE}
protected = pytest.mark.parametrize("options", SOME_PROTECTED.values(), ids=SOME_PROTECTED)
eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **__: _compilations.extend([event] * ("backend_compile" in event))
)


@contextlib.contextmanager
def compilations():
    """Yields a list that holds one entry for each backend compilation, once the block ends."""
    seen, start = [], len(_compilations)
    yield seen
    seen.extend(_compilations[start:])


@contextlib.contextmanager
def recorded_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def run_counting(step, carry, steps=3):
    with compilations() as seen:
        for _ in range(steps):
            carry = step(carry)
    return carry, len(seen)


def types(tree, weak=True):
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, [(t.shape, t.dtype, weak and t.weak_type) for t in map(jax.typeof, leaves)]


def numbers(leaf):
    if jnp.issubdtype(jnp.asarray(leaf).dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return np.asarray(jnp.asarray(leaf))


def assert_same_bits(got, want):
    assert types(got, weak=False) == types(want, weak=False)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert numbers(a).tobytes() == numbers(b).tobytes(), (a, b)


def assert_close(got, want, rtol=0.0, atol=0.0):
    wide = lambda x: np.asarray(x).astype(np.complex128)
    np.testing.assert_allclose(wide(got), wide(want), rtol, atol)


def operations(function, *args):
    """The primitives of a jaxpr, in order, with those of its inner jaxprs."""

    def walk(jaxpr):
        for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
            yield eqn.primitive.name
            for value in eqn.params.values():
                for inner in value if isinstance(value, tuple) else (value,):
                    if hasattr(inner, "eqns"):
                        yield from walk(inner)

    return list(walk(jax.make_jaxpr(function)(*args)))


def training_step(tx, loss, grad_dtype=None, keywords=()):
    """`keywords` names the extra arguments that `update` is given."""

    def step(carry):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params)
        if grad_dtype is not None:
            grads = jax.tree.map(lambda g: g.astype(grad_dtype), grads)
        extra = {"value": value, "grad": grads, "value_fn": loss, "obj_fn": loss}
        updates, state = tx.update(grads, state, params, **{k: extra[k] for k in keywords})
        return optax.apply_updates(params, updates), state

    return step


def iterate(step, carry, steps):
    return jax.lax.fori_loop(0, steps, lambda _, c: step(c), carry)


@jax.tree_util.register_pytree_node_class
class Strict:
    """A container that takes nothing but arrays."""

    def __init__(self, value):
        self.value = jnp.asarray(value)

    def tree_flatten(self):
        return (self.value,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def fixed_step(tx, grads):
    def step(carry):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return step


def through(tx, w, grads):
    """The last state and every update, with the weights held still."""
    return jax.lax.scan(lambda s, g: tx.update(g, s, w)[::-1], tx.init(w), grads)


def mean(x):
    return float(np.asarray(x, np.float64).mean())


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def mesh_of(kind=AxisType.Auto, shape=(4,), names=("d",)):
    return Mesh(np.array(jax.devices()).reshape(shape), names, axis_types=(kind,) * len(names))


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))


def using(mesh):
    return jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else jax.sharding.use_mesh(mesh)


def per_device(function, *args):
    rows = PartitionSpec("d")
    return jax.jit(jax.shard_map(function, mesh=mesh_of(), in_specs=rows, out_specs=rows))(*args)


def on_host(tree):
    return jax.tree.map(
        lambda x: jax.device_put(x, x.sharding.with_memory_kind("pinned_host")), tree
    )


def collectives(jitted, *args):
    """The kind and result type of each collective in the compiled program."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    text = jitted.lower(*args).compile().as_text()
    return [(kind, result) for result, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", text)]


def distance_to_two(params):
    return sum(jnp.sum(jnp.abs(leaf - 2) ** 2) for leaf in jax.tree.leaves(params))
