"""A wrapper around `stabilize` trains rightly or is refused, even if we cannot read it."""

import inspect
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, bf16, f16, f32, fixed_step, iterate, mean

import stable_state as ss

W = {"w": jnp.ones(2048, bf16)}


def train(tx, params=W):
    step = fixed_step(tx, jax.tree.map(jnp.ones_like, params))
    return mean(iterate(step, (params, tx.init(params)), 100)[0]["w"])


def edited(function, old, new):
    """Returns the function as a later optax might write it."""
    names = dict(vars(sys.modules[function.__module__]))
    source = inspect.getsource(function)
    assert old in source
    exec(source.replace(old, new), names)
    return names[new if old == function.__name__ else function.__name__]


@pytest.mark.parametrize("name", ["new_state", "update_fns", "chain"])
def test_a_chain_that_is_written_differently(name):
    chain = edited(optax.chain, name, "renamed")
    with pytest.raises(ss.DriftError, match=r"params\['w'\].*Wrap the outermost"):
        train(chain(ss.stabilize(optax.sgd(2e-3)), optax.scale(0.05)))
    assert_close(train(chain(ss.stabilize(optax.sgd(1e-3))), {"w": jnp.ones(2)}), 0.9, 1e-5)


def test_a_chain_whose_list_of_states_starts_full():
    chain = edited(optax.chain, "new_state = []", "new_state = [None]")
    tx = chain(ss.stabilize(optax.sgd(2e-3)), optax.scale(0.05))
    with pytest.raises(ss.DriftError, match="cannot tell"):
        tx.update(W, tx.init(W), W)


@pytest.mark.parametrize("name", ["hparams", "sched_hps", "numeric_hps"])
def test_an_inject_hyperparams_that_is_written_differently(name):
    inject = edited(optax.inject_hyperparams, name, "renamed")
    with pytest.raises(ss.DriftError, match="cannot tell"):
        train(inject(lambda b2: ss.stabilize(optax.adam(1e-3, b2=b2)))(b2=0.999))


@pytest.mark.parametrize("other", [f32, f16])
def test_flatten_over_mixed_dtypes(other):
    params = W | {"gain": jnp.ones(8, other)}
    tx = optax.flatten(ss.stabilize(optax.adam(1e-3)))
    with pytest.raises(ss.DriftError, match=r"params\['w'\].*stabilize\(flatten"):
        tx.init(params)
    with pytest.raises(ss.DriftError, match="flatten"):
        tx.update(params, tx.init(jnp.ones(2056)), params)
    assert_close(train(ss.stabilize(optax.flatten(optax.adam(1e-3))), params), 0.9, 0.003)
    assert_close(train(tx), 0.9, 0.003)


def injected(**hyperparameters):
    make = lambda learning_rate=1e-3, b2=0.875: ss.stabilize(optax.adam(learning_rate, b2=b2))
    return optax.inject_hyperparams(make)(**hyperparameters)


@pytest.mark.parametrize(
    "b2",
    [
        np.array(0.999),
        jnp.array(0.999),
        optax.constant_schedule(0.999),
        lambda step: jnp.where(step < 10_000, 0.9, 0.999),
        lambda step: 0.9 if step < 10 else 0.999,
    ],
)
def test_a_decay_that_would_become_one(b2):
    with pytest.raises(ss.DriftError, match=r"hyperparams\['b2'\].*hyperparam_dtype"):
        injected(b2=b2).init(W)


def test_a_decay_that_is_traced_or_set_later():
    with pytest.raises(ss.DriftError, match="cannot see"):
        jax.jit(lambda b2: injected(b2=b2).init(W))(0.999)
    state = injected().init(W)
    state.hyperparams["b2"] = jnp.array(0.999)
    with pytest.raises(ss.DriftError, match=r"turns 0.999 into 1.0"):
        injected().update(W, state, W)


def test_harmless_schedules_and_traced_rates_are_accepted():
    rate, b2 = optax.constant_schedule(2**-10), lambda step: jnp.where(step < 1000, 0.875, 0.9)
    assert_close(train(injected(learning_rate=rate, b2=b2)), 1 - 100 / 1024, 0.003)
    state = jax.jit(lambda rate: injected(learning_rate=rate).init(W))(0.5)
    assert state.hyperparams["learning_rate"] == 0.5
    decaying = optax.cosine_decay_schedule(1.0, 1000)
    assert injected(learning_rate=decaying).init({"w": jnp.ones(2, f16)}).count == 0


@pytest.mark.parametrize("position", range(3))
def test_only_the_last_stage_of_process_may_protect_the_weights(position):
    aggregating = getattr(pytest.importorskip("optax.experimental"), "aggregating", None)
    if aggregating is None:
        pytest.skip("older optax has no process")
    stages = [optax.scale(0.5), optax.scale(0.5)]
    stages.insert(position, ss.stabilize(optax.sgd(4e-3)))
    if position == 2:
        assert_close(train(aggregating.process(*stages)), 0.9, 0.01)
    else:
        with pytest.raises(ss.DriftError, match=r"stabilize\(process"):
            train(aggregating.process(*stages))
    assert_close(train(ss.stabilize(aggregating.process(*stages))), 0.9, 0.01)
