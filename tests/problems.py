"""Four kinds of linear regression. Narrow state that does well on one can fail on another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from catalogue import keywords_of
from regression import optimizer
from support import f32, training_step

import stable_state as ss

STEPS, PARTS, WIDTH = 2000, 4, 32
_rng = np.random.default_rng(0)
_BEST = _rng.normal(size=(WIDTH + 1, WIDTH))
_OFFSET = _rng.normal(size=_BEST.shape)
_IDENTITY = np.eye(WIDTH)
_CORRELATED = np.linalg.qr(_rng.normal(size=(WIDTH, WIDTH)))[0] / np.arange(1, WIDTH + 1)[:, None]


class Problem(NamedTuple):
    start: np.ndarray  # the kernel, with the bias as its last row
    best: np.ndarray
    mixing: np.ndarray = _IDENTITY
    label_noise: float = 0.0
    is_full_batch: bool = False


PROBLEMS = {
    "noisy": Problem(0 * _BEST, _BEST / 4, label_noise=0.5),
    # The minimum is so distant that the gradients hardly change from one step to the next.
    "full-batch": Problem(0 * _BEST, 30 * np.sign(_BEST) + 10 * _BEST, is_full_batch=True),
    "ill-conditioned": Problem(0 * _BEST, _BEST / 4, _CORRELATED, label_noise=0.01),
    "far from the origin": Problem(
        _BEST + _OFFSET / 20, _BEST, np.diag(np.logspace(-0.5, 0.5, WIDTH)), is_full_batch=True
    ),
}


class Run(NamedTuple):
    losses: np.ndarray  # the mean noiseless loss in each part of the run, relative to the first
    moved: np.ndarray  # how far each element of the kernel has moved in the first part


def runs(name, options, seeds):
    """Trains in one compiled program. Returns a `Run` for each problem, for each seed of noise."""
    bare = optimizer(name)
    tx = ss.stabilize(bare, **options)

    def train(problem, seed):
        def loss(params, inputs, noise):
            kernel, bias = params["kernel"] - problem.best[:-1], params["bias"] - problem.best[-1]
            errors = inputs @ problem.mixing @ kernel + bias - noise
            return jnp.sum(errors**2) / (2 * len(inputs))

        everything = jnp.concatenate([_IDENTITY, -_IDENTITY]) * WIDTH**0.5

        def step(carry, key):
            inputs, noise = jax.random.normal(key, (2, *everything.shape))
            inputs = jnp.where(problem.is_full_batch, everything, inputs)
            batch_loss = lambda params: loss(params, inputs, problem.label_noise * noise)
            carry = training_step(tx, batch_loss, f32, keywords_of(name))(carry)
            return carry, loss(carry[0], everything, 0)

        def part(carry, keys):
            carry, losses = jax.lax.scan(step, carry, keys)
            return carry, (losses.mean(), carry[0]["kernel"])

        params = {"kernel": problem.start[:-1], "bias": problem.start[-1]}
        keys = jax.random.split(jax.random.key(0), (PARTS, STEPS // PARTS))
        state = ss.stabilize(bare, key=seed, **options).init(params)
        losses, kernels = jax.lax.scan(part, (params, state), keys)[1]
        return Run(losses / loss(params, everything, 0), kernels[0] - params["kernel"])

    stacked = jax.tree.map(lambda *x: jnp.asarray(np.stack(x)), *PROBLEMS.values())
    every_problem = lambda seed: jax.lax.map(lambda problem: train(problem, seed), stacked)
    results = jax.device_get(jax.lax.map(every_problem, jnp.arange(seeds)))
    return [
        {kind: Run(*(x[seed, i] for x in results)) for i, kind in enumerate(PROBLEMS)}
        for seed in range(seeds)
    ]


def shortfalls(got, want):
    """Returns, for each problem, the factor by which a run is worse than the float32 run."""
    # Once a loss has fallen ten thousand times, what is left of it does not matter.
    factors = {
        kind: float(((got[kind].losses + 1e-4) / (want[kind].losses + 1e-4)).max())
        for kind in PROBLEMS
    }
    moved, expected = abs(got["full-batch"].moved), abs(want["full-batch"].moved)
    return factors | {
        "mean distance": float(max(moved.mean() / expected.mean(), expected.mean() / moved.mean())),
        "longest distance": float((moved / np.maximum(expected, expected.mean())).max()),
    }
