"""Keras's own `fit` and optimizer, with the manual's lines."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
import pytest
from pages import run_page
from support import assert_close

import stable_state as ss

pytestmark = pytest.mark.filterwarnings("error:fuse_backward")

FusedModel = run_page("docs/integrations.md", "Keras")["FusedModel"]
X = np.random.default_rng(0).normal(size=(16, 64)).astype(np.float32)


def fitted(kind):
    keras.utils.set_random_seed(0)
    model = kind([keras.Input((64,)), *(keras.layers.Dense(64, "tanh") for _ in range(6))])
    model.compile(keras.optimizers.AdamW(1e-3, epsilon=1e-4, global_clipnorm=0.1), "mse")
    losses = model.fit(X, X / 4, batch_size=4, epochs=3, shuffle=False, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]
    return model


def test_fit_is_fused_and_trains_to_the_same_weights():
    fused, stock = fitted(FusedModel), fitted(keras.Sequential)
    for got, want in zip(fused.get_weights(), stock.get_weights(), strict=True):
        assert_close(got, want, atol=1e-5)

    groups = fused.trainable_variables, fused.non_trainable_variables, fused.optimizer.variables
    state = tuple([each.value for each in group] for group in (*groups, fused.metrics_variables))
    assert "rewrote this step" in ss.memory(fused.train_step, state, (X[:4], X[:4])).fusing[0]
