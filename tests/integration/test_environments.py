"""Real environments and evolution strategies, whose `select`s and `jit`s we did not write."""

import gymnax
import jax
import jax.numpy as jnp
import pytest
from evosax.algorithms import CMA_ES
from jax import lax
from support import assert_close, bf16, f32

import stable_state as ss
from stable_state.testing import assert_carry_invariant, assert_no_recompiles

KEY = jax.random.key(0)


@pytest.mark.filterwarnings("ignore:scatter inputs")
@pytest.mark.parametrize("name", ["Pendulum-v1", "UmbrellaChain-bsuite", "Pong-misc"])
def test_an_environment_is_repaired_in_64_bit_mode(name, x64, monkeypatch):
    def rollout():
        env, params = gymnax.make(name)
        action = env.action_space(params).sample(KEY)
        step = lambda state, key: env.step(key, state, action, params)[1:3]
        return lax.scan(step, env.reset(KEY, params)[1], jax.random.split(KEY, 250))[1]

    with pytest.raises(TypeError, match="select"):
        rollout()
    report = ss.explain(lambda total: total + rollout().sum(), jnp.zeros(()))
    assert "gymnax" in report.refused.site.line.file and "stabilize_loops()" in str(report)
    rewards = ss.stabilize_loops()(rollout)()
    assert rewards.any()
    monkeypatch.setattr(lax, "select", jnp.where)
    assert_close(rewards, ss.stabilize_loops()(rollout)(), 1e-5)


def evolution(dtype=f32):
    strategy = CMA_ES(population_size=8, solution=jnp.ones(4, dtype))
    params = strategy.default_params

    def step(state, key):
        population, state = strategy.ask(key, state, params)
        return strategy.tell(key, population, (population**2).sum(-1), state, params)[0]

    return step, strategy.init(KEY, jnp.ones(4, dtype), params)


def evolve(step, state):
    for key in jax.random.split(KEY, 30):
        state = step(state, key)
    return state.best_fitness


def test_a_run_is_guarded():
    with pytest.raises(AssertionError, match=r"(?s)ask compiled.*tell compiled.*state\.std"):
        assert_no_recompiles()(evolve)(*evolution())
    step, state = evolution()
    with assert_no_recompiles():
        assert evolve(step, ss.settle(step, state, KEY)) < 0.1


def test_weak_types_can_be_left_out_of_an_assertion():
    with pytest.raises(AssertionError, match="check_weak_types=False"):
        assert_carry_invariant(*evolution(), KEY)
    assert_carry_invariant(*evolution(), KEY, check_weak_types=False)
    with pytest.raises(AssertionError, match=r"\n\n  carry\.\w+   bfloat16"):
        assert_carry_invariant(*evolution(bf16), KEY, check_weak_types=False)
