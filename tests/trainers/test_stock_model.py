"""Tunix's own Qwen3, unchanged but tiny, in its own trainers with the manual's recipe."""

import inspect
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from pages import ROOT, run_page
from tunix.sft.dpo.dpo_trainer import DPOTrainer, DPOTrainingConfig, TrainingInput
from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

import stable_state as ss

pytestmark = pytest.mark.filterwarnings("error:fuse_backward")

qwen = runpy.run_path(str(ROOT / "benchmarks/qwen.py"))
recipe = run_page("docs/integrations.md", "Tunix")
TINY = {"num_layers": 3, "vocab_size": 32, "embed_dim": 64, "hidden_dim": 256, "head_dim": 16}
TINY |= {"num_heads": 4, "num_kv_heads": 2, "dtype": jnp.float32}
TOKENS = jax.random.randint(jax.random.key(0), (2, 5), 0, 32)
BATCH = qwen["batch_of"](TOKENS)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-2, eps=1e-4))


def weights(model):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(nnx.state(model))]).astype("f8")


def model_of(dtype=jnp.float32, **sizes):
    return qwen["create"](qwen["Setting"](CLIPPED, PeftTrainer, dtype), **TINY | sizes).model


def assert_alike(ends, start, most_error):
    assert np.linalg.norm(ends[0] - ends[1]) < most_error * np.linalg.norm(ends[1] - start)


def test_the_benchmark_trains(capsys):
    setting = qwen["Setting"](ss.stabilize(CLIPPED, state_dtype="8bit"))
    losses = qwen["train"](setting, steps=8, length=8, **TINY)
    assert losses[-1] < 0.5 * losses[0] and "tokens a second" in capsys.readouterr().out


def test_the_benchmark_plans_the_recipe_of_the_manual():
    source = inspect.getsource(qwen["Fusing"].jit_train_and_eval_step)
    assert source in (ROOT / "docs/integrations.md").read_text()


@pytest.mark.parametrize(
    ("options", "dtype", "is_tied", "most_error"),
    [({}, jnp.float32, True, 1e-3), ({"state_dtype": "8bit"}, jnp.bfloat16, False, 0.05)],
)
def test_the_recipe_trains_to_the_stock_trainers_weights(options, dtype, is_tied, most_error):
    ends = []
    for kind in recipe["FusedTrainer"], PeftTrainer:
        model = model_of(dtype, use_tied_embedding=is_tied)
        start = weights(model)
        config = TrainingConfig(eval_every_n_steps=100, max_steps=4)
        trainer = kind(model, ss.stabilize(CLIPPED, **options), config)
        trainer.train([BATCH] * 4)
        ends.append(weights(model))
    assert_alike(ends, start, most_error)


def test_the_recipe_is_fused_and_holds_no_copy_of_the_model():
    config = TrainingConfig(eval_every_n_steps=100)
    trainers = [kind(model_of(), CLIPPED, config) for kind in (recipe["FusedTrainer"], PeftTrainer)]
    fused, stock = plans = [ss.memory(qwen["step_of"](t), BATCH) for t in trainers]
    assert "rewrote this step" in fused.fusing[0]
    assert (fused.not_donated, stock.not_donated) == ((), ("model",))
    new_outputs = [plan.peak - plan.arguments - plan.constants - plan.temporary for plan in plans]
    assert new_outputs[0] < 0.05 * fused.parts["model"] and new_outputs[1] >= stock.parts["model"]


def test_the_recipe_in_a_trainer_that_is_built_on_it():
    class FusedDPO(recipe["Fusing"], DPOTrainer):
        pass

    mask = jnp.ones((2, 2), int)
    pairs = TrainingInput(
        prompt_ids=TOKENS[:, :2],
        prompt_mask=mask,
        chosen_ids=TOKENS[:, 2:4],
        chosen_mask=mask,
        rejected_ids=TOKENS[:, 3:],
        rejected_mask=mask,
    )
    ends = []
    for kind in FusedDPO, DPOTrainer:
        model, reference = model_of(num_layers=2), model_of(num_layers=2)
        config = DPOTrainingConfig(eval_every_n_steps=100, max_steps=3)
        kind(model, reference, ss.stabilize(CLIPPED), config).train([pairs] * 3)
        ends.append(weights(model))
    assert_alike(ends, weights(reference), 1e-3)
