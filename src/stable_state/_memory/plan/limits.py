"""How much of a GPU's memory, and of its host's, the installed JAX may allocate."""

import math
import os
from collections.abc import Callable

from jaxlib import xla_client

from .cards import Card

HOST_LIMIT_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
HIGHEST_FRACTION = 0.98  # The CUDA context and the kernels need the rest.
_DEFAULT_HOST_LIMIT = 64  # in GiB, whatever the variable's name says
_DEFAULT_FRACTION = 0.75
_UNTOLD_FRACTION = 0.8  # XLA compiles for this share of a card if no allocator gives it a limit.
_FRACTION_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


def fraction_variable() -> str:
    """Returns the variable to set. The second is deprecated, but JAX refuses both together."""
    return next((name for name in _FRACTION_VARIABLES if os.getenv(name)), _FRACTION_VARIABLES[0])


def pool_fraction() -> float | None:
    """Returns the share of a card that JAX's pool may take, or `None` if there is no pool."""
    fraction = min(_positive(float, fraction_variable(), _DEFAULT_FRACTION), 1)
    options = xla_client.generate_pjrt_gpu_plugin_options()
    if options["allocator"] == "platform":
        return None
    may_grow = options.get("memory_fraction_policy") == "0.75+" and options.get("preallocate", True)
    return 1 if may_grow and options["allocator"] in ("default", "bfc") else fraction


def capacity_of(card_size: int) -> int:
    return int(min(pool_fraction() or 1, HIGHEST_FRACTION) * card_size)


def as_the_compiler_sees(card: Card) -> Card:
    """Returns a description for which XLA rematerializes as much as it does on the real card."""
    limit = (pool_fraction() or _UNTOLD_FRACTION) * card.device_memory_size
    return card._replace(device_memory_size=round(limit / _UNTOLD_FRACTION))


def host_limit() -> int:
    """Returns the bytes of pinned host memory that XLA's GPU client may allocate."""
    return int(_positive(int, HOST_LIMIT_VARIABLE, _DEFAULT_HOST_LIMIT)) * 2**30


def _positive(parse: Callable[[str], float], variable: str, default: float) -> float:
    text = os.getenv(variable)
    try:
        number = parse(text) if text else default
    except ValueError:
        number = 0
    if not 0 < number < math.inf:
        kind = "integer" if parse is int else "number"
        raise ValueError(f"{variable} must be a positive {kind}, such as {default}, not {text!r}")
    return number
