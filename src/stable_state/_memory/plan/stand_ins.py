"""Exporting a step that calls Python or cuDNN. Neither can be compiled for a GPU that is absent."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array

UNEXPORTABLE = {
    "debug_callback",
    "debug_print",
    "io_callback",
    "pure_callback",
    "dot_product_attention_fwd_wrapper",
    "dot_product_attention_bwd_wrapper",
}


def export_with_stand_ins(step: jax.stages.Wrapped, replaced: Iterable[Primitive]) -> Any:
    """Returns a function that exports `step` for CUDA, without these primitives."""
    # The export is never saved, so its custom calls need not be stable between versions.
    return jax.export.export(
        step,
        platforms=["cuda"],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("ALL")],
        _override_lowering_rules=tuple((primitive, _stand_in) for primitive in replaced),
    )


def _stand_in(context: Any, *operands: Any, **_: Any) -> list[Any]:
    """Barriers make the operands and the results exist in memory together."""

    def results(*arrays: Array) -> list[Array]:
        held = lax.optimization_barrier(arrays)
        # A result gets the sharding of an operand like it. XLA would merge equal results.
        like = {x.shape: x for x in reversed(held)}
        filled = [
            (like.get(aval.shape, jnp.zeros(aval.shape)) + number).astype(aval.dtype)
            for number, aval in enumerate(context.avals_out, 1)
        ]
        return _after(*lax.optimization_barrier((held, _after(held, filled))))

    plain = context.replace(tokens_in=mlir.TokenSet(), tokens_out=None)
    context.set_tokens_out(context.tokens_in)
    return mlir.lower_fun(results)(plain, *operands)


def _after(arrays: Sequence[Array], values: Sequence[Array]) -> list[Array]:
    """Returns the values, but computed in a way that reads all of `arrays`."""
    flag = lax.optimization_barrier(jnp.ones((), bool))
    for x in arrays:
        flag |= (x == x).all()
    return [lax.select(flag, x, lax.full_like(x, 0)) for x in values]
