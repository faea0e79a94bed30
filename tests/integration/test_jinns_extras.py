import optax
import pytest
from jinns.solver import GetJinnsVariableName
from ode import solve
from support import STOCHASTIC

import stable_state as ss


def callback_value_fn(params, batch, loss):
    return loss.evaluate(params, batch)[0]


@pytest.mark.parametrize("options", [{}, {"state_dtype": "float64"}])
def test_lbfgs(x64, options):
    names = {"value": "train_loss_value", "grad": "grads", "batch": "batch", "loss": "loss"}
    extra = {keyword: GetJinnsVariableName(name) for keyword, name in names.items()}
    extra["value_fn"] = callback_value_fn
    tx = ss.stabilize(optax.lbfgs(), **options)
    error, state, _ = solve(tx, 60, extra_optax_args_and_kwargs=extra)
    assert error < 1e-3
    assert state[0].count == 60


@pytest.mark.parametrize("options", [{}, STOCHASTIC])
def test_a_state_field_for_acceleration(options):
    tx = ss.stabilize(optax.contrib.schedule_free_adamw(0.02), **options)
    error, _, _ = solve(tx, 600, opt_state_field_for_acceleration="z")
    assert error < 0.02
