"""u' = -u with u(0) = 1 on [0, 1], posed for jinns."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jinns
from support import compilations


class Decay(jinns.loss.ODE):
    def equation(self, t, u, params):
        return jax.grad(lambda t: u(t, params)[0])(t) + u(t, params)


def solve(tx, steps, **options):
    """The largest error against exp(-t), the last state, and the count of compilations."""
    layers = ((eqx.nn.Linear, 1, 8), (jnp.tanh,), (eqx.nn.Linear, 8, 1))
    u, weights = jinns.nn.PINN_MLP.create(key=jax.random.key(0), eqx_list=layers, eq_type="ODE")
    params = jinns.parameters.Params(nn_params=weights, eq_params={})
    data = jinns.data.DataGeneratorODE(key=jax.random.key(1), nt=32, tmin=0, tmax=1, method="grid")
    loss = jinns.loss.LossODE(
        u=u,
        dynamic_loss=Decay(),
        initial_condition=(0.0, 1.0),
        params=params,
        loss_weights=jinns.loss.LossWeightsODE(dyn_loss=1.0, initial_condition=1.0),
    )
    with compilations() as compiled:
        result = jinns.solve(
            n_iter=steps,
            init_params=params,
            data=data,
            loss=loss,
            optimizer=tx,
            verbose=False,
            **options,
        )
    t = jnp.linspace(0, 1, 11)[:, None]
    error = jnp.abs(jax.vmap(u, (0, None))(t, result[0]) - jnp.exp(-t)).max()
    return float(error), result[5], len(compiled)
