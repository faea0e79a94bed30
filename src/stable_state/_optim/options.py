"""The options of `stabilize`, checked once."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from .._cast.enforce import OnDrift
from .._cast.rounding import Key, check_key
from .._codecs.selection import KeepWide
from .._codecs.storage import PrecisionState, StochasticState, Wrapper
from .._core.types import BFLOAT16, FLOAT32, INT8, DType, Leaf
from .._report.errors import check_choice, check_flag

UpdatesLike = Literal["params", "grads"] | None
Rounding = Literal["nearest", "stochastic"]
Weights = Literal["stochastic", "compensated", "nearest"] | None
KeepWideLike = Iterable[Hashable] | Callable[[KeyPath, Leaf], bool]


@dataclasses.dataclass(frozen=True)
class Options:
    """Compared by value, so that a rebuilt optimizer can reuse a compiled program."""

    on_drift: OnDrift
    updates_like: UpdatesLike
    dtype_name: str | None  # by name, since to NumPy float64 equals `None`
    rounding: Rounding
    check_values: bool
    weights: Weights
    keep_wide: KeepWide

    @property
    def state_dtype(self) -> DType | None:
        return None if self.dtype_name is None else jnp.dtype(self.dtype_name)

    @property
    def narrow_dtype(self) -> DType | None:
        """What the leaves that can bear it are stored in, if that is narrower than float32."""
        return self.state_dtype if self.dtype_name in ("bfloat16", "int8") else None

    @property
    def protects_weights(self) -> bool:
        return self.weights in ("stochastic", "compensated")

    @property
    def compute_dtype(self) -> DType | None:
        if self.state_dtype is None:
            return FLOAT32 if self.protects_weights else None
        return self.state_dtype if self.narrow_dtype is None else FLOAT32

    @property
    def residual_dtype(self) -> DType | None:
        if self.weights != "compensated":
            return None
        return INT8 if self.narrow_dtype == INT8 else np.dtype(np.int16)

    @property
    def shows_noisy_weights(self) -> bool:
        """Whether the half-precision weights that the optimizer sees carry rounding noise."""
        return self.weights == "stochastic" or self.residual_dtype == INT8

    @property
    def wrapper(self) -> type[Wrapper] | None:
        if self.protects_weights or self.narrow_dtype == INT8:
            return PrecisionState
        return StochasticState if self.rounding == "stochastic" else None


def parse_options(
    on_drift: OnDrift,
    updates_like: UpdatesLike,
    state_dtype: DTypeLike | None,
    rounding: Rounding | None,
    key: Key | None,
    check_values: bool,
    weights: Weights,
    keep_wide: KeepWideLike,
) -> Options:
    check_choice("on_drift", on_drift, "cast", "raise", "warn")
    check_choice("updates_like", updates_like, "params", "grads", None)
    check_choice("rounding", rounding, "nearest", "stochastic", None)
    check_choice("weights", weights, "stochastic", "compensated", "nearest", None)
    check_flag("check_values", check_values)
    dtype = None if state_dtype is None else _parse_dtype(state_dtype)
    if rounding is None:
        noisy = dtype == INT8 or weights in ("stochastic", "compensated")
        rounding = "stochastic" if noisy else "nearest"
    wide = _parse_keep_wide(keep_wide)
    name = None if dtype is None else dtype.name
    options = Options(on_drift, updates_like, name, rounding, bool(check_values), weights, wide)
    _check_together(options)
    if key is not None:
        if options.wrapper is None:
            raise ValueError(
                'key is only used with rounding="stochastic", int8 state or protected weights: '
                "set one of them, or drop the key"
            )
        check_key(key)
    return options


def check_available(dtype: DType | None) -> None:
    """Asked when the optimizer runs, since 64-bit mode may be entered after it is built."""
    if dtype is not None and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            'state_dtype=float64 needs 64-bit mode: jax.config.update("jax_enable_x64", True)'
        )


def _check_together(options: Options) -> None:
    narrow, protected = options.narrow_dtype, options.protects_weights
    if options.rounding == "stochastic" and narrow is None and not protected:
        raise ValueError(
            'rounding="stochastic" needs state_dtype=jnp.bfloat16 or jnp.int8: with '
            f"state_dtype={options.state_dtype} there is no narrow store to round into"
        )
    if options.rounding == "nearest" and narrow == INT8:
        raise ValueError(
            'state_dtype=int8 cannot take rounding="nearest": a running average changes by far '
            "less than one code a step, so it would stall. Leave rounding out, which makes it "
            "stochastic"
        )
    if protected and options.updates_like != "params":
        raise ValueError(
            f'weights="{options.weights}" conflicts with updates_like={options.updates_like!r}: '
            "each update is the exact difference between two of a weight's values, so it has "
            "that weight's dtype. Leave updates_like out"
        )
    if options.keep_wide and options.compute_dtype is None:
        raise ValueError("keep_wide needs a state_dtype: without one, no leaf is narrowed")


def _parse_keep_wide(value: KeepWideLike) -> KeepWide:
    if callable(value):
        return value
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(type(name) in (str, int) for name in names):
        raise TypeError(
            "keep_wide must be field names or dict keys, or a function of (path, leaf), "
            f"not {value!r}"
        )
    return names


def _parse_dtype(value: DTypeLike) -> DType:
    allowed = "state_dtype must be bfloat16, int8, float32, float64 or None"
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        raise ValueError(f"{allowed}, not {value!r}") from None
    if dtype == jnp.float16:
        raise ValueError(
            "state_dtype=float16 would flush moments to zero: the square of a gradient below "
            "1e-4 is less than the smallest float16. bfloat16 has the same size and the range "
            "of float32"
        )
    if dtype not in (BFLOAT16, INT8, FLOAT32, jnp.float64):
        raise ValueError(f"{allowed}, not {dtype}")
    return dtype
