"""Trains an MLP on handwritten digits with float32, nearest bf16 and stochastic bf16 state.

    python examples/precision.py [plot.png]

The data is the UCI set of optically scanned digits (Alpaydin and Kaynak), as bundled with
scikit-learn. The weights are float32 in every run, so only the state's precision differs.
"""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import stable_state as ss

SEEDS = 5
ROUNDS = 120
STEPS_A_ROUND = 50
BATCH = 64
HELD_OUT = 400
SETTINGS = {
    "float32": lambda key: {"state_dtype": jnp.float32},
    "nearest bf16": lambda key: {"state_dtype": jnp.bfloat16, "rounding": "nearest"},
    "stochastic bf16": lambda key: {"state_dtype": jnp.bfloat16, "key": key},
}


def digits():
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images = jnp.asarray(images[order] / 16, jnp.float32)
    labels = jnp.asarray(labels[order])
    return (images[HELD_OUT:], labels[HELD_OUT:]), (images[:HELD_OUT], labels[:HELD_OUT])


def loss(model, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(images), labels).mean()


@eqx.filter_jit
def train(setting, key, training, held_out):
    """The training loss, the held-out loss and the mean second moment after each round."""
    model_key, batch_key, rounding_key = jax.random.split(key, 3)
    model = eqx.nn.MLP(64, 10, 64, 1, key=model_key)
    tx = ss.stabilize(optax.adam(1e-3), **SETTINGS[setting](rounding_key))

    def step(carry, rows):
        model, state = carry
        grads = ss.grad(loss)(model, *(column[rows] for column in training))
        updates, state = tx.update(grads, state, model)
        return (eqx.apply_updates(model, updates), state), None

    def one_round(carry, batches):
        (model, state), _ = ss.scan(step, carry, batches)
        moments = jax.tree.leaves(optax.tree_utils.tree_get(state, "nu"))
        moment = jnp.concatenate([x.ravel() for x in moments]).astype(jnp.float32).mean()
        return (model, state), jnp.stack([loss(model, *training), loss(model, *held_out), moment])

    batches = jax.random.randint(batch_key, (ROUNDS, STEPS_A_ROUND, BATCH), 0, len(training[1]))
    return ss.scan(one_round, (model, tx.init(model)), batches)[1]


def plot(curves, path):
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    titles = ("Training loss", "Held-out loss", "Adam's second moment (mean)")
    steps = STEPS_A_ROUND * np.arange(1, ROUNDS + 1)
    for column, (axes, title) in enumerate(zip(figure.subplots(1, 3), titles, strict=True)):
        for (setting, runs), style in zip(curves.items(), ("-", "-", "--"), strict=True):
            values = runs[:, :, column]
            axes.plot(steps, values.mean(0), style, label=setting, linewidth=2)
            axes.fill_between(steps, values.min(0), values.max(0), alpha=0.15)
        axes.set(title=title, xlabel="step", yscale="log")
    figure.axes[0].legend(title=f"state (mean and range of {SEEDS} seeds)")
    figure.savefig(path, dpi=110)


def main(path="precision.png"):
    data = digits()
    curves = {}
    for setting in SETTINGS:
        runs = np.array([train(setting, jax.random.key(seed), *data) for seed in range(SEEDS)])
        training, held_out, moment = runs[:, -1].T
        print(
            f"{setting:16} held-out loss {held_out.mean():.4f} "
            f"({held_out.min():.4f} to {held_out.max():.4f}), "
            f"training loss {training.mean():.5f}, second moment {moment.mean():.2e}",
            flush=True,
        )
        curves[setting] = runs
    plot(curves, path)
    print(f"wrote {path}")
    spread = curves["float32"][:, -1, 1]
    stochastic = curves["stochastic bf16"][:, -1, 1].mean()
    if not spread.min() <= stochastic <= spread.max():
        raise SystemExit("stochastic rounding ended outside the spread of the float32 seeds")


if __name__ == "__main__":
    main(*sys.argv[1:])
