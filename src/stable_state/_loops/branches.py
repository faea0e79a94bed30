"""Drop-in replacements for `lax.cond` and `lax.switch`.

`lax` is called first, so branches that agree give the same program. If it refuses them, we read
each branch's output types, and call it again with branches that convert their outputs.

The user's function is still traced only once, because all three passes evaluate one jaxpr, which
JAX caches. Otherwise an if-elif chain would be traced 3**depth times. An inlined `jit` would do the
same, but it forgets the source line of each operation.
"""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PyTree

from .._core.arguments import check_callable, check_choice
from .._core.casting.checks import Checks, add_check, deferring_checks, is_lost, raise_if_broken
from .._core.casting.leaves import widen
from .._core.compat import jit_is_disabled, lax_cond, lax_select, lax_switch, make_varying
from .._core.pytrees.types import Kind, Leaf, as_operand, aval_of, kind_of, type_of
from .._core.tracing.program import body_of
from .._core.tracing.trace import Failure, attempt, discard
from .._core.user_steps.packing import layer_numbers, pack, unpack
from .._core.user_steps.statics import Untouched, refuse_escaping_tracers, refuse_untyped_arrays
from .outputs import Conversion, Outputs, agree, survey
from .policy import Policy
from .wrappers import Function, GetFunction, named_after, wrapper_of

Result = TypeVar("Result")
BranchOnDrift = Literal["widen", "warn", "raise"]
CallLax = Callable[[list[Function], Sequence[PyTree]], PyTree]


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., Result],
    false_fun: Callable[..., Result],
    *operands: PyTree,
    on_drift: BranchOnDrift = "widen",
    operand: PyTree = ...,
) -> Result:
    """Like `jax.lax.cond`, but the branches' outputs need not have exactly the same types.

    Each leaf gets the narrowest type that holds the values of both branches. A constant such as `0`
    is broadcast to the other branch's shape. Leaves that are not arrays are allowed if both
    branches return the same one. A boolean is never joined with an integer. The older form
    `cond(pred, true_operand, true_fun, false_operand, false_fun)` works too.

    Under `vmap` every branch runs on every element, but a run-time check in a nested `cond` still
    raises only for the branch that is taken, unless a `jit`, a loop or a `lax.cond` lies between
    the two. Under `jax.disable_jit()`, each branch is also traced for its types, if it can be.

    Args:
        pred: A boolean scalar that chooses the branch.
        true_fun: The function to call on `operands` if `pred` is true.
        false_fun: The function to call otherwise.
        *operands: The arguments of either function.
        on_drift: `"widen"` joins the output types, and `"warn"` also warns of that. `"raise"`
            refuses any difference between them.
        operand: A single operand, as older versions of `lax.cond` took it.

    Returns:
        The output of the chosen branch, in the joined types.

    Raises:
        DriftError: If the outputs differ in structure, or in a way that cannot be joined.
        equinox.EquinoxRuntimeError: At run time, if no dtype can hold every value of both branches,
            as with int32 and float32, and the chosen value does not fit.

    Examples:
        >>> ss.cond(True, lambda total: 0, lambda total: total + 1, jnp.ones(2))
        Array([0., 0.], dtype=float32)
    """
    if len(operands) == 2 and not callable(true_fun) and callable(operands[1]):
        # This is `cond(pred, true_operand, true_fun, false_operand, false_fun)`.
        if_true, if_false = false_fun, operands[1]
        operands = true_fun, operands[0]
        true_fun, _alive = wrapper_of(if_true, _on_one_operand, 0)
        false_fun, _also_alive = wrapper_of(if_false, _on_one_operand, 1)
    return _branch(
        lambda functions, operands: lax_cond(pred, *functions, *operands),
        "cond",
        {"true_fun": true_fun, "false_fun": false_fun},
        _operands(operands, operand),
        on_drift,
    )


def switch(
    index: Int[ArrayLike, ""],
    branches: Sequence[Callable[..., Result]],
    *operands: PyTree,
    on_drift: BranchOnDrift = "widen",
    operand: PyTree = ...,
) -> Result:
    """Like `jax.lax.switch`, but the branches' output types are joined, as in `cond`.

    Args:
        index: An integer scalar that chooses the branch. It is clipped to the valid range.
        branches: The functions to choose from.
        *operands: The arguments of the chosen function.
        on_drift: `"widen"` joins the output types, and `"warn"` also warns of that. `"raise"`
            refuses any difference between them.
        operand: A single operand, as older versions of `lax.switch` took it.

    Returns:
        The output of the chosen branch, in the joined types.

    Raises:
        DriftError: If the outputs differ in structure, or in a way that cannot be joined.

    Examples:
        >>> ss.switch(1, [lambda: jnp.float32(0.5), lambda: jnp.int8(2)])
        Array(2., dtype=float32)
    """
    return _branch(
        lambda functions, operands: lax_switch(index, functions, *operands),
        "switch",
        {f"branches[{number}]": branch for number, branch in enumerate(branches)},
        _operands(operands, operand),
        on_drift,
    )


def select(pred: ArrayLike, on_true: ArrayLike, on_false: ArrayLike, *, on_drift: Policy) -> Array:
    """Like `lax.select`, but the operands are joined as the outputs of `cond` are."""
    operands = {"on_true": on_true, "on_false": on_false}
    types = [aval_of(x) for x in operands.values()]
    if not all(types) or len({(x.shape, x.dtype) for x in types if x}) == 1:
        return lax_select(pred, on_true, on_false)
    outputs = {label: Outputs.of_operand(x) for label, x in operands.items()}
    agreement = agree("select", outputs, on_drift)
    target = agreement.targets[0]
    checks: Checks = {}
    for label, risks in agreement.risks.items():  # An element that is not chosen may be anything.
        value = jnp.asarray(as_operand(operands[label]))
        value = widen(value, dataclasses.replace(target, dtype=value.dtype, weak_type=False))
        chosen = jnp.where(jnp.asarray(pred, bool) == (label == "on_true"), value, 0)
        add_check(checks, risks[0], is_lost(chosen, target.dtype))
    return _checked(lax_select(pred, widen(on_true, target), widen(on_false, target)), checks)


def _on_one_operand(get_function: GetFunction, position: int) -> Function:
    return named_after(get_function(), lambda *operands: get_function()(operands[position]))


def _operands(operands: tuple[PyTree, ...], operand: PyTree) -> tuple[PyTree, ...]:
    if operand is ...:
        return operands
    if operands:
        raise TypeError("pass operands by position or one as operand=, not both")
    return (operand,)


def _branch(
    call_lax: CallLax,
    name: str,
    branches: dict[str, Function],
    operands: tuple[PyTree, ...],
    on_drift: BranchOnDrift | Policy,
) -> PyTree:
    if not isinstance(on_drift, Policy):
        check_choice("on_drift", on_drift, "widen", "warn", "raise")
    policy = Policy.of(on_drift, None)
    for label, branch in branches.items():
        check_callable(label, branch)
    packed = [pack(operand, kept_static=layer_numbers(operand)) for operand in operands]
    for number, operand in enumerate(packed):
        refuse_untyped_arrays(operand, f"operands[{number}]")
    wrapped = {label: wrapper_of(f, _Branch) for label, f in branches.items()}
    ours = {label: branch for label, (branch, _) in wrapped.items()}

    def as_they_are() -> PyTree:
        output, checks = call_lax([branch.traced_once for branch in ours.values()], packed)
        return _checked(unpack(output), checks)

    def surveys() -> dict[str, Outputs]:
        with jax.disable_jit(False):
            return {label: jax.eval_shape(b.surveyed, *packed) for label, b in ours.items()}

    if jit_is_disabled():  # `lax` would run one branch, and compare nothing.
        outputs = attempt(surveys)
        if isinstance(outputs, Failure) or not outputs:  # The branches may need concrete values.
            return as_they_are()
    else:
        try:
            return as_they_are()
        except TypeError as error:
            if isinstance(error, jax.errors.JAXTypeError) or _was_raised_in_a_branch(error):
                raise
            refusal = error
        outputs = surveys()
        if len({output.signature for output in outputs.values()}) < 2:
            raise refusal
        discard(refusal)

    agreement = agree(name, outputs, policy)
    converting = [branch.converting(agreement.conversion(label)) for label, branch in ours.items()]
    arrays, checks = call_lax(converting, packed)
    leaves = agreement.statics | arrays
    return _checked(agreement.treedef.unflatten([leaves[i] for i in sorted(leaves)]), checks)


class _Branch:
    """The forms of one branch that JAX traces. They are kept, so that JAX can reuse its traces."""

    def __init__(self, get_function: GetFunction) -> None:
        def call(*operands: PyTree) -> tuple[PyTree, Checks]:
            return _call(get_function, operands)

        def once(*operands: PyTree) -> tuple[PyTree, Checks]:
            if jit_is_disabled():
                return call(*operands)
            jaxpr, shapes = jax.make_jaxpr(call, return_shape=True)(*operands)
            outputs = body_of(jaxpr)(*jax.tree.leaves(operands))
            return jax.tree.structure(shapes).unflatten(outputs)

        named_after(get_function(), call)
        self.traced_once = named_after(get_function(), once)
        self.surveyed = lambda *operands: survey(lambda: once(*operands), get_function())
        self.converting = functools.cache(
            lambda conversion: lambda *operands: _converted(conversion, *once(*operands))
        )


def _call(get_function: GetFunction, operands: Sequence[PyTree]) -> tuple[PyTree, Checks]:
    """Returns the packed output of the user's branch, and the value checks that were made in it."""
    given = Untouched(**{f"operands[{number}]": x for number, x in enumerate(operands)})
    with deferring_checks() as checks:
        output = get_function()(*[unpack(operand) for operand in operands])
    given.check()
    packed = pack(output, kept_static=layer_numbers(output))
    refuse_escaping_tracers(packed, "output", given)
    return packed, checks


def _was_raised_in_a_branch(error: Exception) -> bool:
    return any(f.f_code is _call.__code__ for f, _ in traceback.walk_tb(error.__traceback__))


def _converted(
    conversion: Conversion, packed: PyTree, checks: Checks
) -> tuple[dict[int, Leaf], Checks]:
    """Returns a branch's arrays in the agreed types, and a flag for the checks of all branches."""
    leaves = jax.tree.leaves(unpack(packed))
    targets = dict(conversion.targets)
    for position, message in conversion.risks:
        value = jnp.asarray(as_operand(leaves[position]))
        add_check(checks, message, is_lost(value, targets[position].dtype))
    for message, varying in conversion.messages:
        flag = jnp.asarray(checks.get(message, False))
        missing = varying - type_of(flag).varying
        checks[message] = make_varying(flag, missing) if missing else flag
    return {i: jnp.asarray(widen(leaves[i], target)) for i, target in targets.items()}, checks


def _checked(output: PyTree, checks: Checks) -> PyTree:
    if not checks:
        return output
    leaves, treedef = jax.tree.flatten(output)
    positions = {
        i
        for i, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array) and kind_of(leaf.dtype) != Kind.OPAQUE
    }
    return treedef.unflatten(raise_if_broken(leaves, positions, checks))
