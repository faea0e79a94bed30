"""The options of `stabilize`: checking them, and what follows from them."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Literal, cast

import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from .._cast.enforce import OnDrift
from .._cast.rounding import Key, check_key
from .._codecs.fields import NARROW_FORMATS, Format
from .._codecs.selection import KeepWide, Preferences, Store, parse_format
from .._codecs.storage import EightBitState, PrecisionState, StochasticState, Wrapper
from .._core.types import BFLOAT16, FLOAT32, INT8, DType, Leaf, default_float
from .._report.errors import check_choice, check_flag

UpdatesLike = Literal["params", "grads"] | None
Rounding = Literal["nearest", "stochastic"]
Weights = Literal["stochastic", "compensated", "nearest"] | None
KeepWideLike = Iterable[Hashable] | Callable[[KeyPath, Leaf], bool]
StoreLike = Mapping[Any, DTypeLike] | Callable[[KeyPath, Leaf], DTypeLike | None] | None

_CODED = frozenset({"8bit", "int8"})


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of one `stabilize`.

    They are compared by value, so that a rebuilt optimizer can reuse a compiled program. The dtype
    is kept as a name, because NumPy takes float64 to be equal to `None`.
    """

    on_drift: OnDrift
    updates_like: UpdatesLike
    state_dtype: str | None
    rounding: Rounding
    check_values: bool
    weights: Weights
    keep_wide: KeepWide
    store: Store

    @property
    def preferences(self) -> Preferences:
        default = self.state_dtype if self.state_dtype in NARROW_FORMATS else "wide"
        return Preferences(cast(Format, default), self.keep_wide, self.store)

    @property
    def narrows(self) -> bool:
        """Whether any leaf may be stored in fewer than 32 bits."""
        return callable(self.store) or not self.named_formats.isdisjoint(NARROW_FORMATS)

    @property
    def chooses_formats(self) -> bool:
        return self.narrows or bool(self.store)

    @property
    def named_formats(self) -> set[str | None]:
        """The formats that `state_dtype` and a `store` dict name."""
        stored = () if callable(self.store) else self.store
        return {self.state_dtype, *(format for _, format in stored)}

    @property
    def protects_weights(self) -> bool:
        return self.weights in ("stochastic", "compensated")

    @property
    def compute_dtype(self) -> DType | None:
        """The dtype that the inner optimizer's floats are promoted to, if there is one."""
        if self.state_dtype == "float64":
            return np.dtype(np.float64)
        return FLOAT32 if self.state_dtype or self.store or self.protects_weights else None

    @property
    def residual_dtype(self) -> DType | None:
        if self.weights != "compensated":
            return None
        return INT8 if self.state_dtype in _CODED else np.dtype(np.int16)

    @property
    def shows_noisy_weights(self) -> bool:
        """Whether the half-precision weights that the optimizer sees carry rounding noise."""
        return self.weights == "stochastic" or self.residual_dtype == INT8

    @property
    def wrapper(self) -> type[Wrapper] | None:
        """The class of the state. A `store` function can still turn it into `EightBitState`."""
        if "8bit" in self.named_formats:
            return EightBitState
        if self.protects_weights or "int8" in self.named_formats:
            return PrecisionState
        return StochasticState if self.rounding == "stochastic" else None

    def check_formats(self, formats: Iterable[str | None]) -> None:
        coded = sorted(_CODED.intersection(formats))
        if coded and self.rounding == "nearest":
            raise ValueError(
                f'{coded[0]} state cannot take rounding="nearest": a running average changes by '
                'far less than one code a step, so it would stall. Pass rounding="stochastic"'
            )


def parse_options(
    on_drift: OnDrift,
    updates_like: UpdatesLike,
    state_dtype: DTypeLike | None,
    rounding: Rounding | None,
    key: Key | None,
    check_values: bool,
    weights: Weights,
    keep_wide: KeepWideLike,
    store: StoreLike,
) -> Options:
    check_choice("on_drift", on_drift, "cast", "raise", "warn")
    check_choice("updates_like", updates_like, "params", "grads", None)
    check_choice("rounding", rounding, "nearest", "stochastic", None)
    check_choice("weights", weights, "stochastic", "compensated", "nearest", None)
    check_flag("check_values", check_values)
    options = Options(
        on_drift,
        updates_like,
        None if state_dtype is None else _parse_dtype(state_dtype),
        rounding or "nearest",
        bool(check_values),
        weights,
        _parse_keep_wide(keep_wide),
        _parse_store(store),
    )
    if rounding is None and _is_stochastic_by_default(options):
        options = dataclasses.replace(options, rounding="stochastic")
    _check_together(options)
    if key is not None:
        if options.wrapper is None:
            raise ValueError(
                'key is only used with rounding="stochastic", 8-bit state or protected weights: '
                "set one of them, or drop the key"
            )
        check_key(key)
    return options


def check_available(state_dtype: str | None) -> None:
    """This is checked when the optimizer runs, as 64-bit mode may be entered after it is built."""
    if state_dtype == "float64" and default_float() != np.float64:
        raise ValueError(
            'state_dtype=float64 needs 64-bit mode: jax.config.update("jax_enable_x64", True)'
        )


def _is_stochastic_by_default(options: Options) -> bool:
    if options.protects_weights or not _CODED.isdisjoint(options.named_formats):
        return True
    # `state_dtype=jnp.bfloat16` alone has always meant unwrapped state, rounded to the nearest.
    return options.narrows and options.state_dtype != "bfloat16"


def _check_together(options: Options) -> None:
    protected = options.protects_weights
    if options.rounding == "stochastic" and not options.narrows and not protected:
        raise ValueError(
            'rounding="stochastic" needs state_dtype=jnp.bfloat16 or "8bit": with '
            f"state_dtype={options.state_dtype} nothing is stored in a narrow format"
        )
    options.check_formats(options.named_formats)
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


def _parse_store(value: StoreLike) -> Store:
    if value is None or callable(value):
        return () if value is None else value
    if not isinstance(value, Mapping) or not all(type(name) in (str, int) for name in value):
        raise TypeError(
            "store must be a dict from field names or dict keys to dtypes, or a function of "
            f"(path, leaf), not {value!r}"
        )
    return tuple((name, parse_format(dtype, f"store[{name!r}]")) for name, dtype in value.items())


def _parse_dtype(value: DTypeLike) -> str:
    if isinstance(value, str) and value == "8bit":
        return value
    allowed = 'state_dtype must be bfloat16, "8bit", int8, float32, float64 or None'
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
    return dtype.name
