"""Refusing hyperparameters that were ruined before they reached the optimizer.

`optax.inject_hyperparams` casts them to the dtype of the weights. Inside `stabilize` it sees
float32 weights. Around it, it makes Adam's `b2=0.999` equal to 1 in bfloat16, and every update is
NaN. Only its own frame on the call stack still has the values that the user gave.
"""

import inspect
import traceback

import numpy as np

from .._messages.errors import DriftError
from .._pytrees.types import DType, is_half


def refuse_ruined_hyperparameters() -> None:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_optaxs = str(frame.f_globals.get("__name__")).startswith("optax.")
        if is_optaxs and "numeric_hps" in frame.f_locals:
            for name, value in frame.f_locals["numeric_hps"].items():
                _check(name, value, frame.f_locals["dtype"])


def _check(name: str, value: object, dtype: DType | None) -> None:
    if not isinstance(value, float) or dtype is None or not is_half(np.dtype(dtype)):
        return
    rounded = float(np.asarray(value).astype(dtype))
    # Other rounding errors are small, but a rate of 0 or a decay of 1 is another optimizer.
    if rounded != value and rounded in (0, 1, np.inf):
        raise DriftError(
            f"the optax.inject_hyperparams around stabilize casts state.hyperparams[{name!r}] to "
            f"{np.dtype(dtype)}, which turns {value} into {rounded}. Wrap the outermost optimizer, "
            "as in stabilize(inject_hyperparams(...)(...)), or pass hyperparam_dtype=jnp.float32 "
            "to inject_hyperparams."
        )
