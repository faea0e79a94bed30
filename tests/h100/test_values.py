"""The program that XLA makes for an H100 computes what the CPU's does.

The optimized program is run on the CPU. That shows the GPU compiler's rewrites, such as a rounding
that it drops, but not the arithmetic of the hardware.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.backend import get_compile_options
from jax.extend.mlir import hlo_to_stablehlo
from jaxlib import xla_client
from support import EIGHT_BIT, bf16, f16, f32

import stable_state as ss

ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
SHAPES = [(32, 256), (256,)]
INSTRUCTION = re.compile(
    r"\s*(ROOT )?%(\S+) = (\w+)(\[[\d,]*\])(?:\{([\d,]*)\})? ([\w-]+)\(%?([^)]*)"
)
ANNOTATIONS = "metadata", "backend_config", "frontend_attributes", "sharding", "control-pred"


def portable_lines(program):
    """Yields the program without what only a GPU's backend takes: kernels and raw bitcasts."""
    shapes = {}
    for line in program[program.index("\n%") :].splitlines():
        for name in ANNOTATIONS:
            line = line.partition(f", {name}")[0]
        if match := INSTRUCTION.match(line):
            root, name, dtype, shape, layout, operation, operand = match.groups("")
            assert layout == ",".join(sorted(layout.split(","), reverse=True))  # Row-major.
            shapes[name] = shape
            if operation == "bitcast":
                yield f"%{name}.same = {dtype}{shapes[operand]} bitcast-convert(%{operand})"
                line = f"{root}%{name} = {dtype}{shape} reshape(%{name}.same)"
        if " fusion(" in line:
            line = re.sub(r"kind=\w+, calls=", "to_apply=", line.replace(" fusion(", " call("))
        yield line


def as_compiled_for_an_h100(step, *arguments):
    program = ss.memory(step, *arguments, on="H100").compiled.as_text()
    module = xla_client.hlo.hlo_module_from_text(
        "\n".join(["HloModule m", *portable_lines(program)])
    )
    # Otherwise the CPU's compiler could drop casts that the GPU's has kept.
    options = get_compile_options(1, 1, env_options_overrides={"xla_allow_excess_precision": False})
    cpu = jax.devices("cpu")[0]
    code = hlo_to_stablehlo(module.as_serialized_hlo_module_proto())
    return cpu.client.compile_and_load(code, [cpu], options).execute


def share_that_differs(dtype, options, options_on_the_gpu):
    def step_of(options):
        tx = ss.stabilize(ADAMW, **options)

        def step(params, state, grads):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        return jax.jit(step, keep_unused=True)

    random = np.random.default_rng(0)
    draw = lambda size: [jnp.asarray(random.normal(0, size, shape), dtype) for shape in SHAPES]
    params = draw(0.05)
    carry = params, ss.stabilize(ADAMW, **options).init(params)
    on_cpu = step_of(options)
    on_gpu = as_compiled_for_an_h100(step_of(options | options_on_the_gpu), *carry, params)
    different = []
    for _ in range(30):
        grads = draw(1e-3)
        got = on_gpu(jax.tree.leaves((carry, grads)))
        carry = on_cpu(*carry, grads)
        for x, y in zip(got, jax.tree.leaves(carry), strict=True):
            if y.dtype == f32:
                np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-8)
            else:
                different.extend(np.ravel(x != y))
    return np.mean(different)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (bf16, {}),
        (bf16, EIGHT_BIT),
        (bf16, EIGHT_BIT | {"weights": "compensated"}),
        (f16, {"state_dtype": bf16}),
        (f16, {"weights": "compensated"}),
        (f32, {"state_dtype": bf16}),
    ],
)
def test_stored_values_are_those_of_the_cpu(dtype, options):
    assert share_that_differs(dtype, options, {}) < 1e-3


def test_another_rounding_would_be_noticed():
    assert share_that_differs(bf16, {"state_dtype": bf16}, {"rounding": "nearest"}) > 0.02
