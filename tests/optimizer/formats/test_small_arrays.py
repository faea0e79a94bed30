"""Many small arrays go through one kernel on a CPU, and that changes no value."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import assert_same_bits, bf16, mesh_of, operations

import stable_state as ss
from stable_state._optimizer.formats import small_arrays

TX = ss.stabilize(optax.chain(optax.scale_by_rss(), optax.trace(0.5)), state_dtype="8bit")
# Each leaf has a scale of its own, so mixing up two exponents would show.
WEIGHTS = [4.0**i * jnp.linspace(-1, 2, 16, dtype=bf16).reshape(4, 4) for i in range(-2, 1)]
WEIGHTS += [jnp.ones(3, bf16)]


@pytest.fixture(autouse=True)
def three_are_many(monkeypatch):
    monkeypatch.setattr(small_arrays, "_MANY", 3)


def two_steps(weights):
    state = TX.init(weights)
    for _ in range(2):
        updates, state = TX.update(weights, state, weights)
    return updates, state


def update(weights, state):
    return TX.update(weights, state, weights)


@pytest.mark.slow
@pytest.mark.parametrize("is_ensemble", [False, True])
def test_stacking_changes_no_value(is_ensemble, monkeypatch):
    def run():
        function = jax.jit(lambda weights: two_steps(weights))
        if is_ensemble:
            return jax.vmap(function)([jnp.stack([w, 3 * w]) for w in WEIGHTS])
        return function(WEIGHTS)

    got = run()
    monkeypatch.setattr(small_arrays, "_MANY", 100)
    assert_same_bits(got, run())


@pytest.mark.parametrize(("platform", "is_stacked"), [("cpu", True), ("cuda", False)])
def test_only_a_cpu_gets_the_stack(platform, is_stacked):
    traced = jax.jit(update).trace(WEIGHTS, jax.eval_shape(TX.init, WEIGHTS))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.case" in program) == is_stacked


def test_arrays_that_jit_shards_are_not_stacked():
    mesh = mesh_of()
    specs = [("d", None), (None, "d"), (), ()]
    shardings = [NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs]
    step = jax.jit(update, in_shardings=(shardings, None))
    assert "stablehlo.case" not in step.lower(WEIGHTS, jax.eval_shape(TX.init, WEIGHTS)).as_text()


def test_a_derivative_through_the_stack_is_still_refused():
    state = jax.eval_shape(TX.init, WEIGHTS)

    @jax.jit
    def size_of_state(weights, state):
        return ss.plain_state(update(weights, state)[1])[1].trace[0].sum()

    with pytest.raises(ss.DriftError, match="no gradient passes"):
        jax.eval_shape(jax.grad(size_of_state), WEIGHTS, state)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:fuse_backward")
def test_fuse_backward_sees_through_the_stack():
    def step(layers, state):
        def loss(layers):
            return jax.lax.scan(lambda x, w: (x * sum(w), None), jnp.ones(4), layers)[0].sum()

        return TX.update(jax.grad(loss)(layers), state, layers)

    arguments = WEIGHTS[:3], TX.init(WEIGHTS[:3])
    assert "map_small_arrays" in operations(step, *arguments)
    assert_same_bits(jax.jit(ss.fuse_backward(step))(*arguments), jax.jit(step)(*arguments))
