"""Noticing state that was made under other options than those of the optimizer it is given to."""

import jax
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from .._cast.enforce import is_narrower
from .._codecs.selection import select
from .._codecs.storage import (
    BFloat16,
    Codec,
    Int8,
    PrecisionState,
    codec_of,
    is_stored_apart,
    is_wrapper,
)
from .._core.tracing import Failure, try_trace
from .._core.trees import by_path
from .._core.types import FLOAT32, DType, Optimizer, aval_of, dtype_of, is_half
from .._report.errors import DriftError, warn_precision
from .._report.formatting import join_truncated
from .._step.memo import memo_of
from .frozen import trainable
from .init import wide_init
from .inner import is_enclosed
from .options import Options

_CONVERT = "state = stable_state.convert_state(state, tx.init(params))"
_NAMES = {BFloat16: "bfloat16", Int8: "int8", type(None): "full precision"}

Storage = dict[KeyPath, type[Codec | None]]


def check_setting(
    tx: Optimizer, options: Options, state: PyTree, grads: PyTree, params: PyTree
) -> None:
    """Raises if the state cannot be used, and warns if it is stored in other dtypes."""
    if options.protects_weights and params is None:
        raise ValueError(
            f'weights="{options.weights}" rounds each step onto the weights, so it needs them: '
            "call update(grads, state, params)"
        )
    model = grads if params is None else params
    if options.wrapper is None:
        if is_wrapper(state) and not _inner_may_wrap(tx, model):
            raise _other_setting(f"is a {type(state).__name__}, where these options wrap nothing")
    elif not isinstance(state, options.wrapper):
        raise _other_setting(f"is a {type(state).__name__}, not a {options.wrapper.__name__}")
    elif isinstance(state, PrecisionState):
        _check_residuals(state.residuals, options.residual_dtype, params)
    if options.compute_dtype is None or is_enclosed():
        return
    stored = state if options.wrapper is None else state.inner
    if wrong := _stored_otherwise(tx, options, stored, model):
        warn_precision(
            f"this state was made under another setting or release: {join_truncated(wrong, 5)}. "
            f"update keeps the types that it is given, so convert it once: {_CONVERT}"
        )


def _other_setting(difference: str) -> DriftError:
    return DriftError(f"this state was made under another setting: it {difference}. Use {_CONVERT}")


def _check_residuals(residuals: PyTree, dtype: DType | None, params: PyTree) -> None:
    if dtype is None and not jax.tree.leaves(residuals):
        return
    half = {keys for keys, x in by_path(params).items() if is_half(dtype_of(x))}
    wanted, held = set() if dtype is None else half, set(by_path(residuals))
    for paths, difference in (wanted - held, "has no"), (held - wanted, "has a needless"):
        if paths:
            names = join_truncated(sorted("params" + keystr(keys) for keys in paths), 5)
            raise _other_setting(f"{difference} residual for {names}")


def _stored_otherwise(tx: Optimizer, options: Options, stored: PyTree, model: PyTree) -> list[str]:
    dtype, units = options.compute_dtype, jax.tree.leaves_with_path(stored, is_stored_apart)
    assert dtype is not None
    planned = {} if options.narrow_dtype is None else _planned(tx, options, model)
    wrong = []
    for keys, unit in units:
        held = type(codec_of(unit))
        if options.narrow_dtype is None and is_narrower(dtype_of(unit), dtype):
            wrong.append(f"state{keystr(keys)} is in {dtype_of(unit)}, not {dtype}")
        elif held is not (
            wanted := planned.get(keys, type(None) if options.narrow_dtype is None else held)
        ):
            wrong.append(f"state{keystr(keys)} is in {_NAMES[held]}, not {_NAMES[wanted]}")
    return wrong


def _planned(tx: Optimizer, options: Options, model: PyTree) -> Storage:
    """How `init` would store each leaf; empty if it cannot be traced on `model`."""
    floats, dtype = trainable(model), options.narrow_dtype
    assert dtype is not None
    memo = memo_of(getattr(tx.update, "__self__", tx.update))
    key = options, tuple((keys, aval_of(leaf)) for keys, leaf in by_path(model).items())
    if key not in memo:
        init = wide_init(tx, options.compute_dtype, model)
        traced = try_trace(init, floats)
        if isinstance(traced, Failure):
            memo[key] = {}
        else:
            state = traced.leaves, traced.treedef
            codecs = select(init, floats, traced, state, dtype, options.keep_wide).codecs
            memo[key] = {keys: type(codecs.get(keys)) for keys in traced.leaves}
    return memo[key]


def _inner_may_wrap(tx: Optimizer, model: PyTree) -> bool:
    """Whether the wrapper can be that of an inner `stabilize`."""
    if hasattr(tx.update, "stabilized"):
        return True
    traced = try_trace(wide_init(tx, FLOAT32, model), trainable(model))
    return isinstance(traced, Failure) or is_wrapper(traced.result)
