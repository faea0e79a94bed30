"""Tunix's own Qwen3, unchanged but tiny, under the step of `benchmarks/qwen.py`."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from pages import ROOT

import stable_state as ss

pytestmark = pytest.mark.filterwarnings("error:fuse_backward")

qwen = runpy.run_path(str(ROOT / "benchmarks/qwen.py"))
TINY = {"num_layers": 3, "vocab_size": 32, "embed_dim": 64, "hidden_dim": 256, "head_dim": 16}
TINY |= {"num_heads": 4, "num_kv_heads": 2, "dtype": jnp.float32}
TOKENS = jax.random.randint(jax.random.key(0), (2, 5), 0, 32)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-2, eps=1e-4))


def weights(model):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(nnx.state(model))]).astype("f8")


@pytest.mark.parametrize(
    ("options", "dtype", "is_tied", "most_error"),
    [({}, jnp.float32, True, 1e-3), ({"state_dtype": "8bit"}, jnp.bfloat16, False, 0.05)],
)
def test_fused_and_unfused_train_to_the_same_weights(options, dtype, is_tied, most_error):
    ends, barriers = [], []
    for is_fused in True, False:
        setting = qwen["Setting"](ss.stabilize(CLIPPED, **options), dtype, is_fused)
        model, optimizer = qwen["create"](setting, use_tied_embedding=is_tied, **TINY)
        start, step = weights(model), qwen["jitted_step"](setting)
        barriers.append(step.lower(model, optimizer, TOKENS).as_text().count("stablehlo.case"))
        losses = [step(model, optimizer, TOKENS) for _ in range(4)]
        assert losses[-1] < 0.9 * losses[0]
        ends.append(weights(model))
    assert barriers[0] > barriers[1] + TINY["num_layers"]  # On a CPU, a barrier is a branch.
    assert np.linalg.norm(ends[0] - ends[1]) < most_error * np.linalg.norm(ends[1] - start)
