"""The options of `stabilize`, checked once."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from .._cast.enforce import OnDrift
from .._core.types import Kind, kind_of
from .._report.errors import check_choice

UpdatesLike = Literal["params", "grads"] | None
Rounding = Literal["nearest", "stochastic"]


@dataclasses.dataclass(frozen=True)
class Options:
    """Compared by value, so that a rebuilt optimizer can reuse a compiled program."""

    on_drift: OnDrift
    updates_like: UpdatesLike
    state_dtype: Any
    rounding: Rounding
    check_values: bool

    @property
    def stores_bf16(self) -> bool:
        return self.state_dtype is not None and self.state_dtype == jnp.bfloat16

    @property
    def compute_dtype(self) -> Any:
        return jnp.dtype(jnp.float32) if self.stores_bf16 else self.state_dtype


def parse_options(
    on_drift: Any, updates_like: Any, state_dtype: Any, rounding: Any, key: Any, check_values: Any
) -> Options:
    check_choice("on_drift", on_drift, "cast", "raise")
    check_choice("updates_like", updates_like, "params", "grads", None)
    check_choice("rounding", rounding, "nearest", "stochastic")
    if not isinstance(check_values, bool | np.bool_):
        raise ValueError(f"check_values must be True or False, not {check_values!r}")
    dtype = None if state_dtype is None else _parse_dtype(state_dtype)
    options = Options(on_drift, updates_like, dtype, rounding, bool(check_values))
    if rounding == "stochastic":
        if not options.stores_bf16:
            raise ValueError(
                'rounding="stochastic" needs state_dtype=jnp.bfloat16: '
                f"with state_dtype={dtype} there is no bf16 store to round into"
            )
        _check_key(key)
    elif key is not None:
        raise ValueError('key is only used with rounding="stochastic": set that, or drop the key')
    return options


def _parse_dtype(value: Any) -> Any:
    allowed = "state_dtype must be bfloat16, float32, float64 or None"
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
    if dtype not in (jnp.bfloat16, jnp.float32, jnp.float64):
        raise ValueError(f"{allowed}, not {dtype}")
    return dtype


def check_available(dtype: Any) -> None:
    """Asked when the optimizer runs, since 64-bit mode may be entered after it is built."""
    if dtype is not None and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            'state_dtype=float64 needs 64-bit mode: jax.config.update("jax_enable_x64", True)'
        )


def _check_key(key: Any) -> None:
    if key is None:
        raise ValueError('rounding="stochastic" needs key=, a JAX random key or an integer seed')
    if isinstance(key, jax.Array | np.ndarray | np.generic):
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        single = key.ndim == 0 and (typed or kind_of(key.dtype) == Kind.INT)
        if single or (key.shape == (2,) and key.dtype == jnp.uint32):
            return
    elif isinstance(key, int) and not isinstance(key, bool):
        return
    raise TypeError(f"key must be one JAX random key or an integer seed, not {key!r}")
