"""Checking the arguments of the public functions."""

import numpy as np


def check_choice(name: str, value: object, *choices: str | None) -> None:
    if not isinstance(value, str | None) or value not in choices:
        allowed = " or ".join(repr(choice) for choice in choices)
        raise ValueError(f"{name} must be {allowed}, not {value!r}")


def optional_flag(name: str, value: object) -> bool | None:
    if not isinstance(value, bool | np.bool_ | None):
        raise ValueError(f"{name} must be True, False or None, not {value!r}")
    return None if value is None else bool(value)


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")


def check_optimizer(tx: object) -> None:
    has_methods = all(callable(getattr(tx, name, None)) for name in ("init", "update"))
    if isinstance(tx, type) or not has_methods:
        name = getattr(tx, "__name__", None)
        advice = f": call it first, as in {name}(...)" if callable(tx) and name else ""
        raise TypeError(
            "tx must be an optax optimizer (a GradientTransformation or MultiSteps), "
            f"not {name or type(tx).__name__}{advice}"
        )
