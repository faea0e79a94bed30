"""Recognising an optimizer that is built from optax's own parts alone."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._core.types import aval_of


def is_stock_optax(*parts: Any) -> bool:
    """Whether `parts` reach nothing but data and optax's functions, through their closures.

    Running these has no side effect. optax prints only in verbose line searches and Sophia,
    which need a function of the user's. Anything unrecognised counts as the user's.
    """
    pending, seen = list(parts), {}
    while pending:
        for leaf in jax.tree.leaves(pending.pop(), is_leaf=_may_have_behaviour):
            if id(leaf) in seen:
                continue
            seen[id(leaf)] = leaf
            if inspect.isfunction(leaf) and leaf.__globals__.get("__name__", "").startswith(
                "optax."
            ):
                pending.append([_contents(cell) for cell in leaf.__closure__ or ()])
            elif type(leaf) is optax.MultiSteps:
                pending.append(vars(leaf))
            elif not _is_data(leaf):
                return False
    return True


def _may_have_behaviour(node: Any) -> bool:
    return callable(node) or not isinstance(node, tuple | list | dict | None)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never assigned
        return None


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, str | np.dtype | type(jnp.float32)) or aval_of(leaf) is not None
