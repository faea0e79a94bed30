"""Running a function on the CPU with the arithmetic of a GPU."""

import jax
import jax.numpy as jnp
from jax.extend.core import Literal


def evaluated(function, *args, dropping_casts_to):
    """Calls `function`, but every cast to this dtype leaves its operand as it is."""

    def run(jaxpr, constants, operands):
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))
        read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]
        for eqn in jaxpr.eqns:
            inputs = [read(atom) for atom in eqn.invars]
            body = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
            if body is not None:
                outputs = run(getattr(body, "jaxpr", body), getattr(body, "consts", ()), inputs)
            elif eqn.params.get("new_dtype", jnp.bool_) == dropping_casts_to:
                outputs = inputs
            else:
                outputs = jax.tree.leaves(eqn.primitive.bind(*inputs, **eqn.params))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    closed = jax.make_jaxpr(function)(*args)
    return run(closed.jaxpr, closed.consts, args)[0]
