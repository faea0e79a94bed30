import concurrent.futures
import functools
import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P
from pages import BLOCK, ROOT
from support import bf16, f32, mesh_of, put

import stable_state as ss
from stable_state.testing import assert_no_recompiles

X = jnp.ones(4)


def averaging(start, jit=jax.jit, x=X):
    @jit
    def tell(state, x):
        return {"mean": state["mean"] + x}

    tell(tell(tell({"mean": start}, x), x), x)


def counting():
    step = jax.jit(lambda w, n: w * n, static_argnums=1)
    step(X, 1), step(X, 2)


def with_an_inner_lambda():
    body = lambda c, x: (c, x)
    step = jax.jit(lambda w: jax.lax.scan(body, 0.0, X)[1] * w)
    step(step(X.astype(bf16)))


class Scaling:
    def __call__(self, w):
        return w * X


def twice(step, start):
    step(step(start))


RECOMPILING = {
    "dtype": (lambda: averaging(X.astype(bf16)), r"(?s)tell.*state\['mean'\], now f32.*bf16"),
    "weak type": (lambda: averaging(jnp.full(4, 1.0)), r"(?s)tell.*state\['mean'\].*weak"),
    "static value": (counting, "<lambda> compiled again"),
    "commitment": (lambda: averaging(X, x=jax.device_put(X, jax.devices()[0])), "placement"),
    "sharding": (lambda: averaging(X, x=put(X, mesh_of(), "d")), "tell compiled again"),
    "made anew": (lambda: [jax.jit(lambda w: w - 1)(X) for _ in "ab"], r"(?s)test_no_rec.*anew"),
    "equinox": (lambda: averaging(X.astype(bf16), eqx.filter_jit), "tell compiled again"),
    "inner lambda": (with_an_inner_lambda, "at w, now f32"),
    "object": (lambda: twice(jax.jit(Scaling()), X.astype(bf16)), "now f32"),
    "partial": (lambda: twice(jax.jit(functools.partial(Scaling())), X.astype(bf16)), "now f32"),
    "stabilize_step": (
        lambda: averaging(jnp.full(4, 1.0), lambda f: ss.stabilize_step(jax.jit(f))),
        "tell compiled again",
    ),
}


def a_function_and_its_gradient():
    loss = lambda w: (w * w).sum()
    jax.jit(loss)(X)
    jax.jit(jax.grad(loss))(X)
    jax.jit(loss)(2 * X[:2]), jax.jit(jax.grad(loss))(X[:2])
    jax.grad(jax.jit(lambda w: jnp.sin(w).sum()))(X)


def two_lambdas():
    first = jax.jit(lambda w: w + 1)
    second = jax.jit(lambda w: w + 2)
    for function in first, second:
        function(X), function(X)


def an_unused_argument_of_two_shapes():
    init = jax.jit(lambda w, example: w + example.ndim)
    init(X, jnp.ones(2)), init(X, jnp.ones(3))


def our_functions():
    for dtype in bf16, jnp.float16:
        tx, w = ss.stabilize(optax.trace(0.9), state_dtype="8bit"), [X.astype(dtype)] * 2
        tx.update(w, tx.update(w, tx.init(w), w)[1], w)
        ss.scan(lambda total, x: (total + x, None), 0.0, w[0])
        ss.testing.assert_compiles_once(lambda w: w, w)


HEALTHY = {
    "stable": lambda: averaging(X),
    "eager": lambda: [jnp.tanh(X.astype(dtype) + 1).sum() for dtype in (f32, bf16)],
    "eager loops": lambda: [jax.lax.scan(lambda c, x: (c + x, x), 0.0, X) for _ in "ab"],
    "eager shard_map": lambda: jax.shard_map(
        lambda x: jnp.sin(x) + jnp.cos(x), mesh=mesh_of(), in_specs=P("d"), out_specs=P("d")
    )(X),
    "two shapes": lambda: list(map(jax.jit(lambda x: 2 * x), (X, jnp.ones(5)))),
    "gradient": a_function_and_its_gradient,
    "two lambdas": two_lambdas,
    "unused": an_unused_argument_of_two_shapes,
    "ours": our_functions,
}


@pytest.mark.parametrize("name", RECOMPILING)
def test_a_function_that_compiles_again_is_named(name):
    program, message = RECOMPILING[name]
    with pytest.raises(AssertionError, match=message), assert_no_recompiles():
        program()


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_passes_in_silence(name, capfd, caplog):
    assert_no_recompiles()(HEALTHY[name])()
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_it_fails_if_the_log_says_nothing():
    logging.disable(logging.CRITICAL)
    try:
        with pytest.raises(AssertionError, match="cannot read JAX's log"), assert_no_recompiles():
            averaging(X)
    finally:
        logging.disable(logging.NOTSET)


def test_it_reads_a_log_that_the_user_has_turned_down_and_leaves_it_so(caplog):
    logger = logging.getLogger("jax._src.interpreters.pxla")
    with caplog.at_level(logging.ERROR, "jax"):
        with pytest.raises(AssertionError, match="tell compiled again"), assert_no_recompiles():
            averaging(X.astype(bf16))
        assert (logger.level, logger.filters) == (logging.NOTSET, [])
    with assert_no_recompiles():
        logger.warning("another message")
    assert caplog.messages == ["another message"]


def test_each_of_two_nested_blocks_sees_its_own_part():
    step = jax.jit(lambda w: w * X)
    with pytest.raises(AssertionError, match="compiled again"), assert_no_recompiles():
        step(X.astype(bf16))
        with assert_no_recompiles():
            step(X)
        reached = True
    assert reached


def test_another_thread_is_left_alone():
    with assert_no_recompiles(), concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(averaging, X.astype(bf16)).result()


def test_an_error_in_the_block_is_not_replaced():
    with pytest.raises(ZeroDivisionError), assert_no_recompiles():
        averaging(X.astype(bf16))
        raise ZeroDivisionError


@pytest.mark.slow
def test_the_manuals_fixture_guards_a_suite(pytester):
    blocks = BLOCK.findall((ROOT / "docs/testing.md").read_text())
    (fixture,) = (code for code, _ in blocks if "autouse" in code)
    pytester.makeconftest(fixture)
    pytester.makepyfile(
        """
        import jax, jax.numpy as jnp, pytest

        @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
        def test_step(dtype):
            step = jax.jit(lambda w: w * jnp.float32(2))
            step(step(jnp.ones(2, dtype)))
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, errors=1)
    result.stdout.fnmatch_lines(["*compiled again*"])
