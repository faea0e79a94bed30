"""Reading the options that a step's own `jit` was given."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import Sharding
from jaxtyping import Array

from ..._core.compat import JITS, jit_p

_Jitted = type(jax.jit(abs))


class JitOptions(NamedTuple):
    """What a function's own `jit` says about each input and output. `None` leaves it open."""

    donated: tuple[int, ...]
    in_shardings: list[Sharding | None]
    out_shardings: list[Sharding | None]
    keep_unused: bool
    compiler_options: dict[str, Any]


def options_of_jits(jaxpr: Jaxpr) -> JitOptions:
    """Reads the options of the `jit`s that take the jaxpr's inputs or give its outputs."""
    donated = set()
    shardings = {}
    keep_unused = False
    compiler_options = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in JITS:
            keep_unused |= eqn.params["keep_unused"]
            compiler_options.update(eqn.params["compiler_options_kvs"])
            flags = zip(eqn.invars, eqn.params["donated_invars"], strict=True)
            donated.update(id(var) for var, is_donated in flags if is_donated)
            given = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
            pairs = zip([*eqn.invars, *eqn.outvars], given, strict=True)
            shardings.update((id(var), s) for var, s in pairs if isinstance(s, Sharding))
    return JitOptions(
        tuple(i for i, var in enumerate(jaxpr.invars) if id(var) in donated),
        [shardings.get(id(var)) for var in jaxpr.invars],
        [shardings.get(id(var)) for var in jaxpr.outvars],
        keep_unused,
        compiler_options,
    )


def without_compiler_options(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Parts a `jax.jit` from its compiler options, with which older JAX cannot call it in a trace.

    The function that is returned may flatten its results.
    """
    traced = function.trace(*args, **kwargs) if type(function) is _Jitted else None
    params = getattr(traced, "_params", {})
    if traced is None or not params.get("compiler_options_kvs"):
        return function, {}

    def call(*args: Any, **kwargs: Any) -> list[Array]:
        # The static arguments are those that match none of the trace's inputs.
        leaves = (
            x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array | int | float)
        )
        operands = [
            next(
                x for x in leaves if (np.shape(x), jax.typeof(x).dtype) == (info.shape, info.dtype)
            )
            for info in jax.tree.leaves(traced.args_info)
        ]
        return jit_p.bind(*traced._consts, *operands, **params | {"compiler_options_kvs": ()})

    return call, dict(params["compiler_options_kvs"])
