"""Primitives that arrange work for XLA's CPU backend, and are plain functions everywhere else."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree


def cpu_primitive(
    name: str,
    plain: Callable[..., list[Array]],
    *,
    output_types: Callable[..., list[Any]],
    batched: Callable[..., tuple[list[Array], list[int | None]]],
    lower_for_cpu: Callable[..., Any],
) -> Primitive:
    """Returns a primitive that computes and differentiates as `plain`, which is its `impl`."""

    def differentiated(primals: list[Array], tangents: list[Any], **params: Any) -> PyTree:
        tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
        return jax.jvp(functools.partial(plain, **params), list(primals), tangents)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(plain)
    primitive.def_abstract_eval(output_types)
    ad.primitive_jvps[primitive] = differentiated
    batching.fancy_primitive_batchers[primitive] = batched
    mlir.register_lowering(primitive, mlir.lower_fun(plain))
    mlir.register_lowering(primitive, lower_for_cpu, platform="cpu")
    return primitive
