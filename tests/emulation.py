"""Running a function on the CPU with the arithmetic of a GPU."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal


def evaluated(function, *args, dropping_casts_to):
    """Calls `function`, but a cast to this dtype and a cast back leave their operand as it is."""
    casts = {}  # from the id of a narrow array to that array and its origin

    def run(jaxpr, constants, operands):
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))
        read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]
        for eqn in jaxpr.eqns:
            inputs = [read(atom) for atom in eqn.invars]
            body = eqn.params.get("jaxpr", eqn.params.get("call_jaxpr"))
            if body is not None:
                outputs = run(getattr(body, "jaxpr", body), getattr(body, "consts", ()), inputs)
            elif eqn.primitive is lax.convert_element_type_p:
                _, origin = casts.get(id(inputs[0]), (None, inputs[0]))
                outputs = [jnp.asarray(origin, eqn.params["new_dtype"])]
                if outputs[0].dtype == dropping_casts_to:
                    casts[id(outputs[0])] = outputs[0], origin
            elif eqn.primitive.name == "stop_gradient":
                outputs = inputs
            else:
                outputs = jax.tree.leaves(eqn.primitive.bind(*inputs, **eqn.params))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    closed = jax.make_jaxpr(function)(*args)
    return run(closed.jaxpr, closed.consts, args)[0]
