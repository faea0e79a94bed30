"""Each rule gives what its primitive gives on whole arrays.

Every axis is as long as the stack, so no wrong label shows as a wrong shape.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import assert_close, mesh_of

from stable_state._core.tracing.program import Program, run, value_of
from stable_state._memory.fuse import rules
from stable_state._memory.fuse.rules import REDUCTIONS, RULES, apply_to_layer, split_of
from stable_state._optimizer.formats.largest import largest_code

N = 2
FLOATS = np.random.default_rng(0).uniform(0.1, 0.9, (2, N, N, N)).astype(np.float32)
INTEGERS = np.random.default_rng(1).integers(1, 8, (2, N, N, N)).astype(np.int32)
UNARY = """abs acos asin asinh atan atanh cbrt ceil cos cosh erf erf_inv erfc exp exp2 expm1 floor
    is_finite log log1p logistic neg optimization_barrier round rsqrt sign sin sinh sqrt square
    stop_gradient tan tanh""".split()  # noqa: SIM905
BINARY = "add atan2 complex div eq ge gt le lt max min mul ne nextafter pow rem sub".split()  # noqa: SIM905
BITWISE = ["shift_left", "shift_right_arithmetic", "shift_right_logical"]


def named(collective):
    """Under `vmap`, a collective's axis becomes an axis of the array."""
    return lambda x, _: [
        jax.vmap(lambda x: collective(x, "i"), axis, None, axis_name="i")(x) for axis in range(3)
    ]


def along_each_axis(function):
    return lambda x, y: [function(x, y, axis) for axis in range(3)]


def reduced(function):
    return lambda x, _: [function(x, axes) for axes in (0, 1, (0, 2), (0, 1, 2))]


ON_FLOATS = {
    **{name: lambda x, _, name=name: getattr(lax, name)(x) for name in UNARY},
    **{name: lambda x, y, name=name: getattr(lax, name)(x, y[:, :1]) for name in BINARY},
    **{name: named(getattr(lax, name)) for name in ("pmax", "pmin", "psum")},
    **{f"reduce_{name}": reduced(getattr(jnp, name)) for name in ("max", "min", "prod", "sum")},
    "reduce_and": reduced(lambda x, axes: (x > 0.2).all(axes)),
    "reduce_or": reduced(lambda x, axes: (x > 0.7).any(axes)),
    "acosh": lambda x, _: lax.acosh(1 + x),
    "add_any": lambda x, y: jax.vjp(lambda x: jnp.sin(x) + x, x)[1](y),
    "bitcast_convert_type": lambda x, _: [lax.bitcast_convert_type(x, t) for t in ("i4", "u2")],
    "broadcast_in_dim": lambda x, _: [
        lax.broadcast_in_dim(x[0], x.shape, (0, 2)),
        lax.broadcast_in_dim(x[:, :1], x.shape, (0, 1, 2)),
    ],
    "clamp": lambda x, y: lax.clamp(0.3, x, y),
    "concatenate": along_each_axis(lambda x, y, axis: lax.concatenate([x, y], axis)),
    "conj": lambda x, y: lax.conj(lax.complex(x, y)),
    "convert_element_type": lambda x, _: x.astype(jnp.bfloat16),
    "copy": lambda x, _: jnp.copy(x),
    "cumsum": along_each_axis(lambda x, _, axis: lax.cumsum(x, axis, reverse=True)),
    "dot_general": lambda x, y: [jnp.einsum(s, x, y) for s in ("abc,dca->abd", "abc,bde->acde")],
    "imag": lambda x, y: lax.imag(lax.complex(x, y)),
    "integer_pow": lambda x, _: x**3,
    "iota": lambda x, _: [lax.broadcasted_iota(t, x.shape, 1) for t in ("int32", "bfloat16")],
    "log2": lambda x, _: jnp.log2(x),
    "name": lambda x, _: checkpoint_name(x, "saved"),
    "one_minus_square": lambda x, y: jax.vjp(jnp.tanh, x)[1](y),
    "pad": lambda x, _: lax.pad(x, 7.0, [(0, 0, 0), (1, -1, 0), (-1, 0, 1)]),
    "real": lambda x, y: lax.real(lax.complex(x, y)),
    "reduce_precision": lambda x, _: lax.reduce_precision(x, 5, 3),
    "reshape": lambda x, _: [
        x.reshape(N, -1),
        x.reshape(-1, N),
        x.reshape(N, 1, N, N),
        lax.reshape(x, x.shape, (2, 0, 1)),
    ],
    "rev": along_each_axis(lambda x, _, axis: lax.rev(x, [axis])),
    "select_n": lambda x, y: lax.select_n(x > y, x, y),
    "sharding_constraint": lambda x, _: lax.with_sharding_constraint(
        x, NamedSharding(mesh_of(shape=(2, 2), names=("a", "b")), PartitionSpec(None, "a"))
    ),
    "slice": lambda x, _: [lax.slice(x, (0, 1, 0), x.shape), lax.slice_in_dim(x, 0, N, 2, 2)],
    "split": along_each_axis(lambda x, _, axis: jnp.split(jnp.concatenate([x, -x], axis), 2, axis)),
    "squeeze": lambda x, _: lax.squeeze(x[:, :1], [1]),
    "stack": along_each_axis(lambda x, y, axis: jnp.stack([x, y], axis)),
    "transpose": lambda x, _: x.transpose(1, 2, 0),
    "unstack": along_each_axis(lambda x, _, axis: jnp.unstack(x, axis=axis)),
}
ON_INTEGERS = {
    **{name: getattr(lax, name) for name in BITWISE},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "largest_code": lambda x, y: largest_code((x - 2 * y).astype(jnp.int8), 1),
    "not": lambda x, _: ~x,
    "clz": lambda x, _: lax.clz(x),
    "population_count": lambda x, _: lax.population_count(x),
}
ON_A_MESH = {"pvary", "psum_invariant", "reshard"}
# Only some releases of JAX have these primitives.
OPTIONAL = {"log2", "one_minus_square", "stack", "unstack", "add_any"}


def test_every_rule_has_a_case():
    assert RULES.keys() == ON_FLOATS.keys() | ON_INTEGERS.keys() | ON_A_MESH


def layer_by_layer(eqn, split, operands):
    layers = []
    for layer in range(N):
        pairs = zip(operands, split.operands, strict=True)
        sliced = [x if axis is None else jnp.split(x, N, axis)[layer] for x, axis in pairs]
        layers.append(apply_to_layer(eqn, split, sliced, np.int32(layer), N))
    if split.result is not None:
        return [jnp.concatenate(each, split.result) for each in zip(*layers, strict=True)]
    reduction = REDUCTIONS[eqn.primitive.name]
    dtype = eqn.outvars[0].aval.dtype
    start = jnp.full(eqn.outvars[0].aval.shape, reduction.start(dtype), dtype)
    return [functools.reduce(reduction.combine, [x for (x,) in layers], start)]


def pairs_of_results(name, function, *arguments):
    """Returns the sliced and the whole result of every split of that primitive in `function`."""
    closed = jax.make_jaxpr(function)(*arguments)
    program = Program.of(closed.jaxpr, closed.consts).opened(body_of_jit)
    values = program.values(arguments)
    pairs = []
    for eqn in program.eqns:
        run(eqn, values)
        starts = (
            [*enumerate(eqn.invars), (None, eqn.outvars[0])] if eqn.primitive.name == name else []
        )
        found = [split_of(eqn, i, d, N) for i, x in starts for d in range(x.aval.ndim)]
        for split in {str(split): split for split in found if split}.values():
            got = layer_by_layer(eqn, split, [value_of(atom, values) for atom in eqn.invars])
            pairs += zip(got, [values[var] for var in eqn.outvars], strict=True)
    return pairs


def body_of_jit(eqn):
    body = eqn.params["jaxpr"] if eqn.primitive.name in ("jit", "pjit") else None
    return body and Program.of(body.jaxpr, body.consts)


def assert_equal_pairs(pairs):
    assert pairs
    for got, want in pairs:
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert_close(got, want, rtol=1e-5)


@pytest.mark.parametrize("name", [*ON_FLOATS, *ON_INTEGERS])
def test_rule(name):
    function, arguments = (
        (ON_FLOATS[name], FLOATS) if name in ON_FLOATS else (ON_INTEGERS[name], INTEGERS)
    )
    pairs = jax.jit(functools.partial(pairs_of_results, name, function))(*arguments)
    if pairs or name not in OPTIONAL:
        assert_equal_pairs(pairs)
    else:
        assert f" {name}" not in str(jax.make_jaxpr(function)(*arguments)).replace("name=", "=")


@pytest.mark.parametrize("name", ["pvary", "psum_invariant"])
def test_rule_in_shard_map(name):
    function = lambda x, y: lax.psum(x * y, "d")
    mapped = jax.shard_map(
        lambda x, y: [
            [z[None] + 0 * x[:1, :1, :1] for z in pair]
            for pair in pairs_of_results(name, function, x, y)
        ],
        mesh=mesh_of(),
        in_specs=(PartitionSpec("d"), PartitionSpec()),
        out_specs=PartitionSpec("d"),
    )
    assert_equal_pairs(
        jax.jit(mapped)(np.arange(4.0 * N**3, dtype="f4").reshape(-1, N, N), FLOATS[0])
    )


def test_reshard():
    mesh = mesh_of(AxisType.Explicit, (2, 2), ("a", "b"))
    reshard = getattr(jax.sharding, "reshard", None) or jax.experimental.shard.reshard
    function = lambda x: reshard(x, NamedSharding(mesh, PartitionSpec(None, "a")))
    x = jax.device_put(FLOATS[0], NamedSharding(mesh, PartitionSpec()))
    pairs = jax.jit(functools.partial(pairs_of_results, "reshard", function))(x)
    assert len(pairs) == 2
    assert_equal_pairs(pairs)


def only_equation(function):
    (eqn,) = jax.make_jaxpr(function)(FLOATS[0]).eqns
    return eqn


def test_a_parameter_that_the_rule_does_not_list_is_declined():
    eqn = only_equation(lax.neg)
    assert split_of(eqn, 0, 0, N)
    assert split_of(eqn.replace(params={"axis": 0}), 0, 0, N) is None


def test_a_rule_whose_layer_has_the_wrong_type_is_declined(monkeypatch):
    eqn = only_equation(lambda x: lax.transpose(x, (1, 0, 2)))
    monkeypatch.setitem(RULES, "transpose", rules.Rule(RULES["neg"].label, "permutation"))
    assert [bool(split_of(eqn, 0, axis, N)) for axis in range(3)] == [False, False, True]
