"""Noticing state that was made with other options than those of the optimizer that gets it."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.tree_util import keystr
from jaxtyping import PyTree

from .._cast.enforce import is_narrower
from .._codecs.fields import Place, widest, with_places
from .._codecs.int8 import has_blocks
from .._codecs.storage import (
    EightBitState,
    Stored,
    array_of,
    format_of,
    is_encoded,
    is_unit,
    is_wrapper,
    residuals_of,
)
from .._core.tracing import Failure
from .._core.trees import by_path
from .._core.types import FLOAT32, DType, Kind, Optimizer, dtype_of, is_half, kind_of
from .._report.errors import DriftError, warn_precision
from .._report.formatting import join_truncated
from .nesting import is_enclosed
from .options import Options
from .probes import InnerInit, Known

_CONVERT = "state = stable_state.convert_state(state, tx.init(params))"


def check_wrapper(
    tx: Optimizer, options: Options, state: PyTree, grads: PyTree, params: PyTree
) -> None:
    """Raises if the state has another wrapper or other residuals than these options need."""
    if options.protects_weights and params is None:
        raise ValueError(
            f'weights="{options.weights}" rounds each step onto the weights, so it needs them: '
            "call update(grads, state, params)"
        )
    name = type(state).__name__
    if options.wrapper is None:
        if is_wrapper(state) and not _inner_may_wrap(tx, grads if params is None else params):
            raise _other_setting(f"has the class {name}, but these options add no wrapper")
    elif isinstance(state, options.wrapper) or (
        callable(options.store) and isinstance(state, EightBitState)
    ):
        _check_residuals(residuals_of(state), options.residual_dtype, params)
    else:
        raise _other_setting(f"has the class {name}, and not {options.wrapper.__name__}")


def note_formats(known: Known, options: Options, stored: PyTree) -> None:
    """Remembers how `init` stores each leaf, so that `update` need not trace it to find out."""
    units = jax.tree.leaves(stored, is_unit)
    known.results[_formats_key(options, units)] = list(map(_storage_of, units))


def check_formats(known: Known, options: Options, stored: PyTree) -> None:
    """Warns if a leaf is stored in another format than `init` would choose."""
    if options.compute_dtype is None or is_enclosed():
        return
    units = jax.tree.leaves(stored, is_unit)
    key, held = _formats_key(options, units), list(map(_storage_of, units))
    expected = known.results.get(key) or _likely_storage(options, stored)
    if held == expected:
        known.results[key] = held
        return
    wrong = [
        f"state{keystr(place.keys)} is in {got}, not {wanted}"
        for (place, _), got, wanted in zip(
            with_places(stored, is_unit), held, expected, strict=True
        )
        if got != wanted and got != "float64"  # A wider leaf does no harm.
    ]
    if wrong:
        warn_precision(
            f"this state was made under another setting or release: {join_truncated(wrong, 5)}. "
            f"update keeps the types that it is given, so convert it once: {_CONVERT}"
        )


def _formats_key(options: Options, units: list[Stored]) -> Hashable:
    return "formats", options, tuple(getattr(array_of(unit), "shape", ()) for unit in units)


def _storage_of(unit: Stored) -> str:
    """Returns the name of a float leaf's format or dtype. It is empty for any other leaf."""
    if is_encoded(unit):
        return format_of(unit)
    return "" if is_unit(unit) or kind_of(dtype_of(unit)) != Kind.FLOAT else str(dtype_of(unit))


def _likely_storage(options: Options, stored: PyTree) -> list[str]:
    """Works out how each leaf should be stored from the state alone, without calling `init`.

    That cannot show which leaves are elementwise. So a wide leaf is taken to be rightly wide,
    unless no leaf at all is narrow.
    """
    dtype, preferences, items = (
        options.compute_dtype,
        options.preferences,
        with_places(stored, is_unit),
    )
    assert dtype is not None
    floats = {
        place.keys: jax.ShapeDtypeStruct(jnp.shape(array_of(unit)), dtype)
        for place, unit in items
        if _storage_of(unit)
    }
    overrides = preferences.overrides(floats)
    any_narrow = any(format_of(unit) != "wide" for _, unit in items)

    def storage(place: Place, unit: Stored) -> str:
        if place.keys not in floats:
            return ""
        format = overrides.get(place.keys) or widest(preferences.default, place.narrowest)
        is_narrow, shape = format_of(unit) != "wide", floats[place.keys].shape
        known_to_narrow = (place.optax_fields or place.keys in overrides) and shape not in (
            (),
            (1,),
        )
        if format == "int8" and is_narrow and not has_blocks(shape):
            return "bfloat16"
        if format != "wide" and (is_narrow or (known_to_narrow and not any_narrow)):
            return format
        wide_enough = format == "float32" or not is_narrower(dtype_of(unit), dtype)
        return _storage_of(unit) if wide_enough and not is_narrow else dtype.name

    return [storage(place, unit) for place, unit in items]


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


def _inner_may_wrap(tx: Optimizer, model: PyTree) -> bool:
    """Whether the state's wrapper can be that of a `stabilize` inside this one."""
    if hasattr(tx.update, "stabilized"):
        return True
    inner = InnerInit(tx, model)
    if inner.known.is_wrapped is None:
        traced = inner.trace(FLOAT32)
        inner.known.is_wrapped = isinstance(traced, Failure) or is_wrapper(traced.result)
    return inner.known.is_wrapped
