"""Tunix's own trainer, which shards, saves and restores the optimizer's state by itself."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from pages import run_page
from support import PROTECTED, assert_same_bits, bf16, f32, mesh_of
from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

import stable_state as ss

FusedTrainer = run_page("docs/integrations.md", "Tunix")["FusedTrainer"]
INPUTS = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)


def loss(model, x):
    return jnp.mean((model(x).astype(f32) - x[:, ::-1]) ** 2)


def trained(kind, options, accumulation, steps, folder):
    """Returns a new trainer after it has restored from `folder` and trained up to `steps`."""
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("fsdp", None))
    config = TrainingConfig(
        eval_every_n_steps=100,
        max_steps=steps,
        gradient_accumulation_steps=accumulation,
        checkpoint_root_directory=str(folder),
    )
    mesh = mesh_of(names=("fsdp",))
    with jax.set_mesh(mesh), mesh:  # Tunix reads the mesh from the older context manager.
        model = nnx.Linear(32, 32, param_dtype=bf16, kernel_init=init, rngs=nnx.Rngs(0))
        trainer = kind(model, ss.stabilize(optax.adamw(0.02), **options), config)
        restored_step = trainer.train_steps
        trainer.with_loss_fn(loss).train([{"x": INPUTS}] * steps * (accumulation or 1))
    return trainer, restored_step


@pytest.mark.parametrize(
    ("setting", "accumulation"),
    [("8bit-stochastic", None), ("8bit-compensated", None), ("8bit-stochastic", 2)],
)
@pytest.mark.parametrize("kind", [PeftTrainer, FusedTrainer])
def test_trains_saves_and_resumes_to_the_same_bits(kind, setting, accumulation, tmp_path):
    options = PROTECTED[setting]
    unbroken, _ = trained(kind, options, accumulation, 12, tmp_path / "unbroken")
    halfway, _ = trained(kind, options, accumulation, 6, tmp_path / "interrupted")
    resumed, restored_step = trained(kind, options, accumulation, 12, tmp_path / "interrupted")
    assert (restored_step, resumed.train_steps) == (6, 12)
    assert loss(resumed.model, INPUTS) < 0.5 * loss(halfway.model, INPUTS)

    got, want = (jax.tree.leaves(nnx.state(t.optimizer)) for t in (resumed, unbroken))
    assert_same_bits(got, want)
    assert_same_bits(resumed.model.kernel[...], unbroken.model.kernel[...])
    codes = [x for x in got if x.shape == (32, 32) and x.dtype.itemsize == 1]
    assert len(codes) >= 2
    assert {x.addressable_shards[0].data.shape for x in codes} == {(8, 32)}
