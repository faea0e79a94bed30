"""Drop-in `cond` and `switch`.

`lax` is asked first, so branches that agree cost nothing. If it refuses, each branch is
surveyed for its types, and `lax` is asked again with branches that convert their outputs.
"""

from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Int, PyTree

from .._cast.checks import Check, is_lost, raise_if_broken
from .._cast.leaves import widen
from .._compat import jit_is_disabled, make_varying
from .._core.tracing import Failure, attempt
from .._core.types import Leaf, LeafType, as_operand, type_of
from .._report.errors import DriftError, check_callable, check_choice
from .._step.calling import Function, GetFunction, wrapper_of
from .._step.packing import pack, setting_positions, unpack
from .._step.statics import Untouched, refuse_escaping_tracers, refuse_untyped_arrays
from .outputs import Agreement, Outputs, agree, survey

Result = TypeVar("Result")
BranchOnDrift = Literal["widen", "raise"]
Choose = Callable[[list[Function], Sequence[PyTree]], PyTree]


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., Result],
    false_fun: Callable[..., Result],
    *operands: PyTree,
    on_drift: BranchOnDrift = "widen",
    operand: PyTree = ...,
) -> Result:
    """`jax.lax.cond`, for branches whose outputs need not have quite the same types.

    Each leaf takes the least type that holds both branches' values, a literal is broadcast,
    and equal non-array leaves ride along. Anything else raises `DriftError`, and so does any
    difference with `on_drift="raise"`. `operand` is `lax`'s older spelling of one operand.

    >>> ss.cond(True, lambda total: 0, lambda total: total + 1, jnp.ones(2))
    Array([0., 0.], dtype=float32)
    """
    return _branch(
        lambda functions, operands: jax.lax.cond(pred, *functions, *operands),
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
    """`jax.lax.switch`, with the branches' outputs joined as in `cond`.

    >>> ss.switch(1, [lambda: jnp.float32(0.5), lambda: jnp.int8(2)])
    Array(2., dtype=float32)
    """
    return _branch(
        lambda functions, operands: jax.lax.switch(index, functions, *operands),
        "switch",
        {f"branches[{number}]": branch for number, branch in enumerate(branches)},
        _operands(operands, operand),
        on_drift,
    )


def _operands(operands: tuple[PyTree, ...], operand: PyTree) -> tuple[PyTree, ...]:
    if operand is ...:
        return operands
    if operands:
        raise TypeError("pass operands by position or one as operand=, not both")
    return (operand,)


def _branch(
    choose: Choose,
    name: str,
    branches: dict[str, Function],
    operands: tuple[PyTree, ...],
    on_drift: BranchOnDrift,
) -> PyTree:
    check_choice("on_drift", on_drift, "widen", "raise")
    for label, branch in branches.items():
        check_callable(label, branch)
    packed = [pack(operand, settings=setting_positions(operand)) for operand in operands]
    for number, operand in enumerate(packed):
        refuse_untyped_arrays(operand, f"operands[{number}]")
    wrapped = [wrapper_of(f, _plain) for f in branches.values()]
    plain = [wrapper for wrapper, _ in wrapped]

    def surveys() -> dict[str, Outputs]:
        wrappers = {label: wrapper_of(f, _surveyed) for label, f in branches.items()}
        with jax.disable_jit(False):
            return {label: jax.eval_shape(w, *packed) for label, (w, _) in wrappers.items()}

    if jit_is_disabled():  # `lax` runs one branch and compares nothing
        outputs = attempt(surveys)
        if isinstance(outputs, Failure) or not outputs:  # it may need values, and may have them
            return unpack(choose(plain, packed))
    else:
        try:
            return unpack(choose(plain, packed))
        except (DriftError, jax.errors.JAXTypeError):
            raise
        except TypeError as error:
            refusal = error
        outputs = surveys()
        if len({output.signature for output in outputs.values()}) < 2:
            raise refusal

    agreement = agree(name, outputs, strict=on_drift == "raise")
    converting = [
        wrapper_of(f, _converting, tuple(agreement.targets.items()), agreement.checked(label))
        for label, f in branches.items()
    ]
    return _assembled(agreement, *choose([wrapper for wrapper, _ in converting], packed))


def _assembled(agreement: Agreement, arrays: dict[int, Leaf], flags: dict[int, Leaf]) -> PyTree:
    """Flags are read out here, as under `vmap` every branch runs on every element."""
    known = agreement.statics | arrays
    checks = {i: Check(flag, agreement.risks[i]) for i, flag in flags.items()}
    return agreement.treedef.unflatten(raise_if_broken([known[i] for i in sorted(known)], checks))


def _call(get: GetFunction, operands: Sequence[PyTree]) -> PyTree:
    given = Untouched(**{f"operands[{number}]": x for number, x in enumerate(operands)})
    output = get()(*map(unpack, operands))
    given.check()
    packed = pack(output, settings=setting_positions(output))
    refuse_escaping_tracers(packed, "output", given)
    return packed


def _plain(get: GetFunction) -> Function:
    return lambda *operands: _call(get, operands)


def _surveyed(get: GetFunction) -> Function:
    return lambda *operands: survey(lambda: unpack(_call(get, operands)), get())


def _converting(
    get: GetFunction,
    targets: tuple[tuple[int, LeafType], ...],
    checked: tuple[tuple[int, bool], ...],
) -> Function:
    def branch(*operands: PyTree) -> tuple[dict[int, Leaf], dict[int, Leaf]]:
        leaves, types = jax.tree.leaves(unpack(_call(get, operands))), dict(targets)
        flags = {}
        for i, at_risk in checked:
            flag = jnp.asarray(
                at_risk and is_lost(jnp.asarray(as_operand(leaves[i])), types[i].dtype)
            )
            missing = types[i].varying - type_of(flag).varying
            flags[i] = make_varying(flag, missing) if missing else flag
        return {i: jnp.asarray(widen(leaves[i], target)) for i, target in targets}, flags

    return branch
