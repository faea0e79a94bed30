"""Real programs of other libraries, whose loops we did not write."""

from unittest import mock

import blackjax
import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import lineax
import numpyro
import optax
import optimistix as optx
import pytest
from flax import nnx
from jax import lax
from loop_cases import OURS
from numpyro.contrib.control_flow import scan as numpyro_scan
from support import assert_close, assert_same_bits, bf16, f32, f64

import stable_state as ss

KEY = jax.random.key(0)
X = jax.random.normal(KEY, (2, 5, 3))


class Cell(nn.RNNCellBase):
    num_feature_axes = 1

    @nn.compact
    def __call__(self, h, x):
        h = nn.LayerNorm()(h + nn.Dense(4, dtype=bf16)(x))
        return h, h


def linen_rnn(dtype=f32):
    start = jnp.zeros((2, 4), dtype)
    params = {"params": {"cell": Cell().init(KEY, start, X[:, 0])["params"]}}
    return nn.RNN(Cell()).apply(params, X, initial_carry=start)


def nnx_rnn(dtype=f32):
    cell = nnx.GRUCell(3, 4, rngs=nnx.Rngs(0))
    return nnx.RNN(cell)(X, initial_carry=jnp.zeros((2, 4), dtype))


def numpyro_nuts():
    model = lambda: numpyro.sample("x", numpyro.distributions.Normal(1.0))
    kernel = numpyro.infer.NUTS(model)
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=25, num_samples=5, progress_bar=False)
    mcmc.run(KEY)
    return mcmc.get_samples()["x"]


def numpyro_walk(dtype=f32):
    def transition(level, _):
        level = level + numpyro.sample("step", numpyro.distributions.Normal())
        return level, level

    model = lambda: numpyro_scan(transition, jnp.zeros((), dtype), None, length=5)[1]
    return numpyro.handlers.seed(model, 0)()


def blackjax_nuts():
    nuts = blackjax.nuts(lambda x: -jnp.sum(x**2), 0.3, jnp.ones(2))
    return nuts.step(KEY, nuts.init(jnp.ones(2)))[0].position


def blackjax_hmc(dtype):
    data = jnp.linspace(0, 1, 3, dtype=f64)
    hmc = blackjax.hmc(lambda x: -jnp.sum((x - data) ** 2), f64(0.1), jnp.ones(3), 5)
    return hmc.step(KEY, hmc.init(jnp.zeros(3, dtype)))[0].position


def diffrax_solve():
    def end(rate):
        term = diffrax.ODETerm(lambda t, y, _: -rate * y)
        options = {"stepsize_controller": diffrax.PIDController(1e-4, 1e-6), "max_steps": 32}
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, None, 1.0, **options).ys[0]

    return jax.value_and_grad(end)(2.0)


def diffrax_counting(dtype):
    class Counting(diffrax.Euler):
        def init(self, *_):
            return jnp.zeros(2, dtype)

        def step(self, terms, t0, t1, y0, args, state, made_jump):
            y, error, dense, _, result = super().step(terms, t0, t1, y0, args, None, made_jump)
            return y, error, dense, state / 2 + y, result

    term = diffrax.ODETerm(lambda t, y, _: -2 * y)
    return diffrax.diffeqsolve(term, Counting(), 0, 1, 0.1, jnp.ones(2)).ys


def lineax_solves():
    matrix = X[0].T @ X[0] + jnp.eye(3)
    operator = lineax.MatrixLinearOperator(matrix, lineax.positive_semidefinite_tag)
    solvers = lineax.CG(1e-5, 1e-5), lineax.GMRES(1e-4, 1e-4)
    return [lineax.linear_solve(operator, jnp.ones(3), solver).value for solver in solvers]


def lineax_lsmr(dtype):
    operator = lineax.MatrixLinearOperator(jnp.diag(jnp.arange(1, 4, dtype=dtype))) * f64(2)
    return lineax.linear_solve(operator, jnp.ones(3, dtype), lineax.LSMR(1e-5, 1e-5)).value


def minimise(dtype, tx=None):
    solver = optx.OptaxMinimiser(tx or optax.adam(f64(0.1)), 1e-6, 1e-6)
    loss = lambda y, _: jnp.sum((y - 2) ** 2)
    return optx.minimise(loss, solver, jnp.zeros(3, dtype), max_steps=1000).value


@pytest.mark.parametrize(
    "run", [numpyro_nuts, blackjax_nuts, diffrax_solve, lineax_solves, linen_rnn, nnx_rnn]
)
def test_a_library_gives_the_same_bits_on_our_functions(run):
    want = run()
    jax.clear_caches()
    spies = {name: mock.Mock(side_effect=function) for name, function in OURS.items()}
    with mock.patch.multiple(lax, **spies):
        assert_same_bits(run(), want)
    jax.clear_caches()
    assert any(spy.called for spy in spies.values())


@pytest.mark.parametrize("run", [linen_rnn, nnx_rnn, numpyro_walk, diffrax_counting])
def test_a_half_precision_start_is_repaired(run):
    with pytest.raises((TypeError, ValueError)):
        run(bf16)
    assert_close(ss.stabilize_loops()(run)(bf16), run(f32), atol=1e-6)


@pytest.mark.parametrize("run", [lineax_lsmr, minimise])
def test_a_float32_start_is_repaired_in_64_bit_mode(run, x64):
    with pytest.raises((TypeError, ValueError)):
        run(f32)
    assert_close(ss.stabilize_loops()(run)(f32), run(f64), atol=1e-3)


def test_a_sampler_is_repaired(x64):
    with pytest.raises(TypeError):
        blackjax_hmc(f32)
    moved = ss.stabilize_loops()(blackjax_hmc)(f32)  # Its random numbers depend on the dtype.
    assert moved.dtype == f64 and 0 < abs(moved).max() < 3


def test_explain_names_the_line_in_a_cell_and_a_remedy_in_reach():
    report = str(ss.explain(lambda x: x + linen_rnn(bf16).sum(), f32(0)))
    assert "h = nn.LayerNorm()" in report and "stabilize_loops" in report
    assert "stable_state.scan" not in report and "settle" not in report


def test_explain_reads_the_loop_of_optimistix(x64):
    report = ss.explain(lambda x: x + minimise(f32).sum(), f32(0))
    assert "float32[3] -> float64[3]" in str(report) and "stabilize_loops" in report.refused.remedy


def test_lbfgs_inside_optimistix_is_told_to_be_wrapped(x64):
    with pytest.raises((TypeError, ValueError), match=r"stabilize\(tx\)"), ss.stabilize_loops():
        minimise(f32, optax.lbfgs())
    with pytest.raises((TypeError, ValueError), match=r"stabilize\(tx\)"):
        ss.explain(lambda x: x + minimise(f32, optax.lbfgs())[0], f32(0))
