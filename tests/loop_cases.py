"""Each `as_` function turns `step(carry) -> carry` into a function that runs it three times."""

import contextlib

import jax
import pytest
from support import i32

import stable_state as ss

OURS = {name: getattr(ss, name) for name in ("scan", "while_loop", "fori_loop", "cond", "switch")}


def as_scan(module, step, **options):
    body = lambda carry, _: (step(carry), None)
    return lambda init: module.scan(body, init, length=3, **options)[0]


def as_while(module, step, **options):
    cond, body = lambda c: c[0] < 3, lambda c: (c[0] + 1, step(c[1]))
    return lambda init: module.while_loop(cond, body, (i32(0), init), **options)[1]


def as_fori(module, step, **options):
    body = lambda _, carry: step(carry)
    return lambda init: module.fori_loop(0, 3, body, init, **options)


def as_steps(module, step, **options):
    stable = module.stabilize_step(step, **options)
    return lambda init: stable(stable(stable(init)))


every_loop = pytest.mark.parametrize("loop", [as_scan, as_while, as_fori])
every_carrier = pytest.mark.parametrize("loop", [as_scan, as_while, as_fori, as_steps])
with_and_without_jit = pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, jax.disable_jit], ids=["compiled", "disable_jit"]
)
