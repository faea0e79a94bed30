"""Which operations can be done a layer at a time, and how.

A rule labels the axes of an operation's operands and of its result, as an einsum string does. If
the layers lie along an axis with some label, they lie along every axis with that label:

    operation             operands        result
    add                   (0, 1) (0, 1)   (0, 1)
    transpose             (0, 1)          (1, 0)
    sum over axis 1       (0, 1)          (0,)

An operand without the label is used whole. A result without it is a reduction over the layers. An
axis that cannot be cut has the label `None`.

One layer keeps its axis, with a size of 1, so most operations run on it with unchanged parameters.
The axis is longer if a reshape has merged further axes into it.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Int

from .. import _compat
from .._pytrees.types import from_aval

Labels = Sequence[Hashable]
Rule = Callable[[JaxprEqn], tuple[Sequence[Labels], Labels]]


class Split(NamedTuple):
    """The axis along which the layers lie in each operand and in the result, if they do."""

    operands: list[int | None]
    result: int | None


def split_of(eqn: JaxprEqn, position: int | None, axis: int, layers: int) -> Split | None:
    """Splits an equation, given the layer axis of one operand, or of the result for `None`."""
    rule = _RULES.get(eqn.primitive.name)
    if rule is None or len(eqn.outvars) != 1:
        return None
    operands, result = rule(eqn)
    label = (result if position is None else operands[position])[axis]
    if label is None:
        return None
    axes = [labels.index(label) if label in labels else None for labels in (*operands, result)]
    for atom, own in zip([*eqn.invars, *eqn.outvars], axes, strict=True):
        if own is not None and not can_be_cut(atom, own, layers):
            return None
    return Split(axes[:-1], axes[-1])


def can_be_cut(atom: Any, axis: int, layers: int) -> bool:
    """JAX cannot slice an explicitly sharded axis, or an array in host memory."""
    own = from_aval(atom.aval)
    is_sharded = bool(own.spec) and own.spec[axis] is not None
    return own.shape[axis] % layers == 0 and not is_sharded and own.memory_space == "device"


def apply_to_layer(
    eqn: JaxprEqn, split: Split, operands: list[Array], layer: Int[Array, ""], layers: int
) -> Array:
    """Does the operation on one layer."""
    name = eqn.primitive.name
    changes = {}
    if name in _SHAPE_PARAMETERS:
        assert split.result is not None
        shape = list(eqn.params[_SHAPE_PARAMETERS[name]])
        shape[split.result] //= layers
        changes[_SHAPE_PARAMETERS[name]] = tuple(shape)
    with _compat.as_equation(eqn, eqn.source_info.traceback):
        (result,) = _compat.bind(eqn, operands, **changes)
        if name == "iota" and eqn.params["dimension"] == split.result:
            return result + (layer * result.shape[split.result]).astype(result.dtype)
    return result


class Reduction(NamedTuple):
    """How the results for single layers are combined, and the value to start from."""

    combine: Callable[[Array, Array], Array]
    start: Callable[[Any], Any]


def _limit(dtype: Any, sign: int) -> Any:
    if dtype == jnp.bool_:
        return sign > 0
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min
    return sign * math.inf


REDUCTIONS = {
    "dot_general": Reduction(jnp.add, lambda _: 0),
    "reduce_sum": Reduction(jnp.add, lambda _: 0),
    "reduce_prod": Reduction(jnp.multiply, lambda _: 1),
    "reduce_max": Reduction(jnp.maximum, lambda dtype: _limit(dtype, -1)),
    "reduce_min": Reduction(jnp.minimum, lambda dtype: _limit(dtype, 1)),
    "reduce_and": Reduction(lax.bitwise_and, lambda dtype: ~jnp.zeros((), dtype)),
    "reduce_or": Reduction(lax.bitwise_or, lambda _: 0),
}


def _shape(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def _elementwise(eqn: JaxprEqn) -> tuple[list[Labels], Labels]:
    """An axis of size 1 is broadcast. A bitcast may add or remove a last axis."""
    result = _shape(eqn.outvars[0])

    def labels(shape: tuple[int, ...]) -> Labels:
        return [d if d < len(result) and n == result[d] else None for d, n in enumerate(shape)]

    operands = [labels(_shape(atom)) for atom in eqn.invars]
    present = {label for each in operands for label in each}
    return operands, [d if d in present else None for d in range(len(result))]


def _along_other_axes(parameter: str) -> Rule:
    """The rule for an operation that mixes the elements along the axes that a parameter names."""

    def rule(eqn: JaxprEqn) -> tuple[list[Labels], Labels]:
        named = eqn.params[parameter]
        mixed = named if isinstance(named, Sequence) else [named]
        labels = [None if d in mixed else d for d in range(len(_shape(eqn.outvars[0])))]
        return [labels] * len(eqn.invars), labels

    return rule


def _broadcast(eqn: JaxprEqn) -> tuple[list[Labels], Labels]:
    result = _shape(eqn.outvars[0])
    pairs = zip(eqn.params["broadcast_dimensions"], _shape(eqn.invars[0]), strict=True)
    return [[d if size == result[d] else None for d, size in pairs]], range(len(result))


def _iota(eqn: JaxprEqn) -> tuple[list[Labels], Labels]:
    return [], range(len(_shape(eqn.outvars[0])))


def _transpose(eqn: JaxprEqn) -> tuple[list[Labels], Labels]:
    return [range(len(_shape(eqn.invars[0])))], eqn.params["permutation"]


def _reshape(eqn: JaxprEqn) -> tuple[list[Labels], Labels]:
    """Two axes correspond if the same number of elements lies before them."""
    before, after = (_shape(atom) for atom in (eqn.invars[0], eqn.outvars[0]))

    def starts(shape: tuple[int, ...]) -> list[int | None]:
        return [math.prod(shape[:d]) if size > 1 else None for d, size in enumerate(shape)]

    shared = set(starts(before)) & set(starts(after)) if eqn.params["dimensions"] is None else ()
    operand, result = ([s if s in shared else None for s in starts(x)] for x in (before, after))
    return [operand], result


def _squeeze(eqn: JaxprEqn) -> tuple[list[Labels], Labels]:
    labels = [
        None if d in eqn.params["dimensions"] else d for d in range(len(_shape(eqn.invars[0])))
    ]
    return [labels], [label for label in labels if label is not None]


def _slice(eqn: JaxprEqn) -> tuple[list[Labels], Labels]:
    sizes = zip(_shape(eqn.invars[0]), _shape(eqn.outvars[0]), strict=True)
    labels = [d if before == after > 1 else None for d, (before, after) in enumerate(sizes)]
    return [labels], labels


def _pad(eqn: JaxprEqn) -> tuple[list[Labels], Labels]:
    labels = [None if any(padding) else d for d, padding in enumerate(eqn.params["padding_config"])]
    return [labels, []], labels


def _reduce(eqn: JaxprEqn) -> tuple[list[Labels], Labels]:
    axes = range(len(_shape(eqn.invars[0])))
    return [axes], [d for d in axes if d not in eqn.params["axes"]]


def _dot(eqn: JaxprEqn) -> tuple[list[Labels], Labels]:
    contracted, batched = eqn.params["dimension_numbers"]
    operands = []
    result: list[Hashable] = [("batch", n) for n in range(len(batched[0]))]
    for side, atom in enumerate(eqn.invars):
        shared = {d: ("sum", n) for n, d in enumerate(contracted[side])}
        shared |= {d: ("batch", n) for n, d in enumerate(batched[side])}
        labels = [shared.get(d, (side, d)) for d in range(len(_shape(atom)))]
        operands.append(labels)
        result += [label for label in labels if label[0] == side]
    return operands, result


_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor
    ge gt imag integer_pow is_finite le log log1p logistic lt max min mul name ne neg nextafter not
    optimization_barrier or pcast pmax pmin population_count pow psum psum_invariant pvary real
    reduce_precision rem reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor
""".split()  # noqa: SIM905

_RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduce),
    "broadcast_in_dim": _broadcast,
    "concatenate": _along_other_axes("dimension"),
    "cumsum": _along_other_axes("axis"),
    "dot_general": _dot,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _along_other_axes("dimensions"),
    "slice": _slice,
    "squeeze": _squeeze,
    "transpose": _transpose,
}

# These operations have a parameter that gives the shape of their result.
_SHAPE_PARAMETERS = {
    "broadcast_in_dim": "shape",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}
