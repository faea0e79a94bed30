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

An operation with a parameter that its rule does not list is not split.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from ..._core import compat
from ..._core.pytrees.types import from_aval
from ..._core.tracing.program import size
from ..._core.tracing.trace import Failure, attempt

Labels = Sequence[Hashable]
Labelling = tuple[Sequence[Labels], Labels]  # of each operand, and of every result


class Rule(NamedTuple):
    """How to label an operation's axes, and the parameters that this takes into account.

    Attributes:
        shape: The parameter that gives the shape of the result, if there is one.
    """

    label: Callable[[JaxprEqn], Labelling | None]
    parameters: str = ""
    shape: str | None = None


class Split(NamedTuple):
    """The axis along which the layers lie in each operand and in the results, if they do."""

    operands: list[int | None]
    result: int | None


def split_of(eqn: JaxprEqn, position: int | None, axis: int, layers: int) -> Split | None:
    """Splits an equation, given the layer axis of one operand, or of the results for `None`."""
    rule = RULES.get(eqn.primitive.name)
    if rule is None or not eqn.params.keys() <= set(rule.parameters.split()):
        return None
    atoms = [*eqn.invars, *eqn.outvars]
    labelling = rule.label(eqn) if all(size(atom) for atom in atoms) else None
    if labelling is None:
        return None
    operands, result = labelling
    label = (result if position is None else operands[position])[axis]
    if label is None:
        return None
    axes = [labels.index(label) if label in labels else None for labels in (*operands, result)]
    split = Split(axes[:-1], axes[-1])
    axes = split.operands + [split.result] * len(eqn.outvars)
    pairs = list(zip(atoms, axes, strict=True))
    if not all(own is None or _can_be_cut(atom, own, layers) for atom, own in pairs):
        return None
    types = [_type_of_layer(atom, own, layers) for atom, own in pairs]
    return split if _gives_these_types(eqn, split, layers, types) else None


def _can_be_cut(atom: Any, axis: int, layers: int) -> bool:
    """JAX cannot slice an explicitly sharded axis, or an array in host memory."""
    own = from_aval(atom.aval)
    is_sharded = bool(own.spec) and own.spec[axis] is not None
    return own.shape[axis] % layers == 0 and not is_sharded and own.memory_space == "device"


def _type_of_layer(atom: Any, axis: int | None, layers: int) -> ShapedArray:
    shape = [n // layers if d == axis else n for d, n in enumerate(_shape(atom))]
    return atom.aval if axis is None else atom.aval.update(shape=tuple(shape))


def _gives_these_types(eqn: JaxprEqn, split: Split, layers: int, types: list[ShapedArray]) -> bool:
    """Asks JAX whether one layer's operands give one layer's results, in case a rule is wrong."""
    operands, wanted = types[: len(eqn.invars)], types[len(eqn.invars) :]
    params = eqn.params | _changes(eqn, split, layers)
    with eqn.ctx.manager:
        found = attempt(lambda: eqn.primitive.abstract_eval(*operands, **params)[0])
    if isinstance(found, Failure):
        return False
    results = found if eqn.primitive.multiple_results else [found]
    return [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in wanted]


def _changes(eqn: JaxprEqn, split: Split, layers: int) -> dict[str, Any]:
    """Returns the parameters that differ for one layer."""
    name = RULES[eqn.primitive.name].shape
    if name is None:
        return {}
    sizes = enumerate(eqn.params[name])
    return {name: tuple(n // layers if d == split.result else n for d, n in sizes)}


def apply_to_layer(
    eqn: JaxprEqn, split: Split, operands: list[Array], layer: Int[Array, ""], layers: int
) -> list[Array]:
    """Does the operation on one layer."""
    with compat.as_equation(eqn):
        results = compat.bind(eqn, operands, **_changes(eqn, split, layers))
        if eqn.primitive.name == "iota" and eqn.params["dimension"] == split.result:
            (counts,) = results
            return [counts + (layer * counts.shape[split.result]).astype(counts.dtype)]
    return results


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
    "largest_code": Reduction(jnp.maximum, lambda _: 0),
    "reduce_min": Reduction(jnp.minimum, lambda dtype: _limit(dtype, 1)),
    "reduce_and": Reduction(lax.bitwise_and, lambda dtype: ~jnp.zeros((), dtype)),
    "reduce_or": Reduction(lax.bitwise_or, lambda _: 0),
}


def _shape(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def _elementwise(eqn: JaxprEqn) -> Labelling | None:
    """An axis of size 1 is broadcast. A bitcast may add or remove a last axis."""
    if len(eqn.outvars) > 1:
        return None
    result = _shape(eqn.outvars[0])

    def labels(shape: tuple[int, ...]) -> Labels:
        return [d if d < len(result) and n == result[d] else None for d, n in enumerate(shape)]

    operands = [labels(_shape(atom)) for atom in eqn.invars]
    present = {label for each in operands for label in each}
    return operands, [d if d in present else None for d in range(len(result))]


def _without(atom: Any, axes: int | Sequence[Hashable]) -> list[int | None]:
    """Labels all axes but these."""
    mixed = axes if isinstance(axes, Sequence) else [axes]
    return [None if d in mixed else d for d in range(len(_shape(atom)))]


def _mixing(parameter: str) -> Callable[[JaxprEqn], Labelling]:
    """For an operation that mixes the elements along the axes that a parameter names."""

    def label(eqn: JaxprEqn) -> Labelling:
        labels = _without(eqn.outvars[0], eqn.params[parameter])
        return [labels] * len(eqn.invars), labels

    return label


def _removing(parameter: str) -> Callable[[JaxprEqn], Labelling | None]:
    """For an operation that removes those axes. A collective may also name axes of the mesh."""

    def label(eqn: JaxprEqn) -> Labelling | None:
        labels = _without(eqn.invars[0], eqn.params[parameter])
        return ([labels], [x for x in labels if x is not None]) if len(eqn.invars) == 1 else None

    return label


def _stack(eqn: JaxprEqn) -> Labelling:
    labels = _without(eqn.outvars[0], eqn.params["axis"])
    return [[x for x in labels if x is not None]] * len(eqn.invars), labels


def _constraint(eqn: JaxprEqn) -> Labelling | None:
    """One layer cannot take the sharding of the axis that the layers lie along."""
    sharding = eqn.params["sharding"]
    if not isinstance(sharding, NamedSharding) or eqn.params["layout"] is not None:
        return None
    spec = compat.partitions(sharding.spec)
    free = None, PartitionSpec.UNCONSTRAINED
    labels = _without(eqn.invars[0], [d for d, axes in enumerate(spec) if axes not in free])
    return None if sharding.memory_kind == "pinned_host" else ([labels], labels)


def _broadcast(eqn: JaxprEqn) -> Labelling:
    result = _shape(eqn.outvars[0])
    pairs = zip(eqn.params["broadcast_dimensions"], _shape(eqn.invars[0]), strict=True)
    return [[d if n == result[d] else None for d, n in pairs]], range(len(result))


def _iota(eqn: JaxprEqn) -> Labelling:
    """A float may not hold the counts, and then a layer's offset would be rounded separately."""
    is_exact = jnp.issubdtype(eqn.params["dtype"], jnp.integer)
    return [], _without(eqn.outvars[0], () if is_exact else eqn.params["dimension"])


def _transpose(eqn: JaxprEqn) -> Labelling:
    return [range(len(_shape(eqn.invars[0])))], eqn.params["permutation"]


def _reshape(eqn: JaxprEqn) -> Labelling:
    """Two axes correspond if the same number of elements lies before them."""
    before, after = (_shape(atom) for atom in (eqn.invars[0], eqn.outvars[0]))

    def starts(shape: tuple[int, ...]) -> list[int | None]:
        return [math.prod(shape[:d]) if n > 1 else None for d, n in enumerate(shape)]

    shared = set(starts(before)) & set(starts(after)) if eqn.params["dimensions"] is None else ()
    operand, result = ([s if s in shared else None for s in starts(x)] for x in (before, after))
    return [operand], result


def _slice(eqn: JaxprEqn) -> Labelling:
    sizes = zip(_shape(eqn.invars[0]), _shape(eqn.outvars[0]), strict=True)
    labels = [d if before == after > 1 else None for d, (before, after) in enumerate(sizes)]
    return [labels], labels


def _pad(eqn: JaxprEqn) -> Labelling:
    labels = [None if any(padding) else d for d, padding in enumerate(eqn.params["padding_config"])]
    return [labels, []], labels


def _reduce(eqn: JaxprEqn) -> Labelling:
    axes = range(len(_shape(eqn.invars[0])))
    return [axes], [d for d in axes if d not in eqn.params["axes"]]


def _dot(eqn: JaxprEqn) -> Labelling:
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


def _alike(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Rule] = {
    **_alike(
        """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp clz complex
        copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag is_finite le log log1p
        log2 logistic lt max min ne neg nextafter not one_minus_square optimization_barrier or
        population_count pow real rem rsqrt select_n shift_left shift_right_arithmetic
        shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor""",
        Rule(_elementwise, "accuracy"),
    ),
    "bitcast_convert_type": Rule(_elementwise, "new_dtype"),
    "conj": Rule(_elementwise, "input_dtype"),
    "convert_element_type": Rule(_elementwise, "new_dtype weak_type sharding"),
    "integer_pow": Rule(_elementwise, "y"),
    "mul": Rule(_elementwise, "out_dtype"),
    "name": Rule(_elementwise, "name"),
    "pvary": Rule(_elementwise, "axes axis_index_groups"),
    "reduce_precision": Rule(_elementwise, "exponent_bits mantissa_bits"),
    "reshard": Rule(_elementwise, "dst_sharding concrete_mesh reduction_order"),
    "round": Rule(_elementwise, "rounding_method"),
    **_alike("pmax pmin psum psum_invariant", Rule(_removing("axes"), "axes axis_index_groups")),
    **_alike(
        "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum largest_code",
        Rule(_reduce, "axes out_sharding"),
    ),
    "broadcast_in_dim": Rule(_broadcast, "shape broadcast_dimensions sharding", "shape"),
    "concatenate": Rule(_mixing("dimension"), "dimension"),
    "cumsum": Rule(_mixing("axis"), "axis reverse"),
    "dot_general": Rule(_dot, "dimension_numbers precision preferred_element_type out_sharding"),
    "iota": Rule(_iota, "dtype shape dimension sharding", "shape"),
    "pad": Rule(_pad, "padding_config"),
    "reshape": Rule(_reshape, "new_sizes dimensions sharding", "new_sizes"),
    "rev": Rule(_mixing("dimensions"), "dimensions"),
    "sharding_constraint": Rule(_constraint, "sharding layout context_mesh unconstrained_dims"),
    "slice": Rule(_slice, "start_indices limit_indices strides", "limit_indices"),
    "split": Rule(_mixing("axis"), "axis sizes"),
    "squeeze": Rule(_removing("dimensions"), "dimensions"),
    "stack": Rule(_stack, "axis"),
    "transpose": Rule(_transpose, "permutation"),
    "unstack": Rule(_removing("axis"), "axis"),
}
