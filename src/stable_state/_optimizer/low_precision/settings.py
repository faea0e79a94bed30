"""The options of `stabilize` that are about precision, and their checks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from ..._core.arguments import check_choice
from ..._core.pytrees.types import BFLOAT16, FLOAT32, INT8, DType, Leaf, default_float
from ..formats.eight_bit import ShardAxes
from ..formats.fields import NARROW_FORMATS, Format
from .selection import Preferences, Store, parse_format

Rounding = Literal["nearest", "stochastic"] | None
Weights = Literal["stochastic", "compensated", "nearest"] | None
ShardAxesLike = str | tuple[str, ...] | None
StoreLike = Mapping[Any, DTypeLike] | Callable[[KeyPath, Leaf], DTypeLike | None] | None


class Settings(NamedTuple):
    """What the user asked for. `None` leaves the choice to the library.

    The dtype is kept as a name, because NumPy takes float64 to be equal to `None`.

    Attributes:
        is_stage: Whether the updates go on to a further transformation, and not onto the weights.
    """

    state_dtype: str | None = None
    rounding: Rounding = None
    weights: Weights = None
    store: Store = ()
    is_stage: bool = False
    shard_axes: ShardAxes | None = None

    @property
    def preferences(self) -> Preferences:
        default = self.state_dtype if self.state_dtype in NARROW_FORMATS else "wide"
        return Preferences(cast(Format, default), self.store)

    @property
    def named_formats(self) -> set[str | None]:
        """The formats that `state_dtype` and a `store` dict name."""
        stored = () if callable(self.store) else self.store
        return {self.state_dtype, *(format for _, format in stored)}

    @property
    def narrows(self) -> bool:
        """Whether any leaf may be stored in fewer than 32 bits."""
        return callable(self.store) or not self.named_formats.isdisjoint(NARROW_FORMATS)

    @property
    def names_a_protection(self) -> bool:
        return self.weights in ("stochastic", "compensated")

    @property
    def names_a_precision(self) -> bool:
        return bool(self.state_dtype or self.store or self.names_a_protection)

    @property
    def accepts_rounding(self) -> bool:
        """Whether the user has asked for optax's own half-precision arithmetic."""
        return self.weights == "nearest" and not self.names_a_precision

    @property
    def may_protect(self) -> bool:
        return self.weights != "nearest" and not self.is_stage

    @property
    def compute_dtype(self) -> DType:
        """The dtype that the inner optimizer's floats are promoted to, if they are."""
        if self.state_dtype != "float64":
            return FLOAT32
        if default_float() != np.float64:  # 64-bit mode may be entered after `stabilize`.
            raise ValueError(
                'state_dtype=float64 needs 64-bit mode: jax.config.update("jax_enable_x64", True)'
            )
        return np.dtype(np.float64)

    def check_formats(self, formats: Iterable[str | None]) -> None:
        if self.rounding == "nearest" and "8bit" in formats:
            raise ValueError(
                '"8bit" state cannot take rounding="nearest": a running average changes by far '
                "less than one code a step, so it would stall. Leave rounding out"
            )


def parse_settings(
    state_dtype: DTypeLike | None,
    rounding: Rounding,
    weights: Weights,
    store: StoreLike,
    is_stage: bool,
    shard_axes: ShardAxesLike,
) -> Settings:
    check_choice("rounding", rounding, "nearest", "stochastic", None)
    check_choice("weights", weights, "stochastic", "compensated", "nearest", None)
    dtype = None if state_dtype is None else _parse_dtype(state_dtype)
    settings = Settings(
        dtype, rounding, weights, _parse_store(store), is_stage, _parse_axes(shard_axes)
    )
    settings.check_formats(settings.named_formats)
    if rounding == "stochastic" and not settings.narrows and not settings.names_a_protection:
        raise ValueError(
            'rounding="stochastic" needs state_dtype=jnp.bfloat16 or "8bit": with '
            f"state_dtype={dtype} nothing is stored in a narrow format"
        )
    if settings.names_a_protection and is_stage:
        raise ValueError(
            f'weights="{weights}" conflicts with updates_like: each update is the exact '
            "difference between two of a weight's values, so it has that weight's dtype. Leave "
            "updates_like out"
        )
    return settings


def _parse_axes(value: ShardAxesLike) -> ShardAxes | None:
    if not isinstance(value, str | tuple | list | None):
        raise TypeError(
            f"shard_axes must be the name of an axis, or a tuple of them, not {value!r}"
        )
    return (value,) if isinstance(value, str) else None if value is None else tuple(value)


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
    allowed = 'state_dtype must be bfloat16, "8bit", float32, float64 or None'
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        raise ValueError(f"{allowed}, not {value!r}") from None
    if dtype == INT8:
        raise ValueError(
            'for one byte an element, pass state_dtype="8bit", not int8. State that was saved as '
            "int8 opens with stable_state.convert_state(saved, tx.init(params))"
        )
    if dtype == jnp.float16:
        raise ValueError(
            "state_dtype=float16 would flush moments to zero: the square of a gradient below "
            "1e-4 is less than the smallest float16. bfloat16 has the same size and the range "
            "of float32"
        )
    if dtype not in (BFLOAT16, FLOAT32, jnp.float64):
        raise ValueError(f"{allowed}, not {dtype}")
    return dtype.name
