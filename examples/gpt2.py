"""GPT-2 as a function of a dict of arrays, with pretrained weights from Hugging Face."""

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

MODEL, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12


def tokenizer():
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def pretrained(dtype):
    """Rounded to bfloat16 first, so that a run in either dtype starts from the same values."""
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as file:
        names = [name for name in file.keys() if not name.endswith(".attn.bias")]  # noqa: SIM118
        return {
            name.removeprefix("transformer."): jnp.asarray(
                file.get_tensor(name).astype(jnp.bfloat16).astype(dtype)
            )
            for name in names
        }


def logits(params, tokens):
    """Computed in float32 whatever the weights' dtype, so that only their storage differs."""

    def weight(name):
        return params[name].astype(jnp.float32)

    def norm(name, x):
        return jax.nn.standardize(x) * weight(f"{name}.weight") + weight(f"{name}.bias")

    def dense(name, x):
        return x @ weight(f"{name}.weight") + weight(f"{name}.bias")

    embedding = weight("wte.weight")
    x = embedding[tokens] + weight("wpe.weight")[: tokens.shape[1]]
    for layer in (f"h.{number}" for number in range(LAYERS)):
        parts = jnp.split(dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x)), 3, axis=-1)
        query, key, value = (part.reshape(*tokens.shape, HEADS, -1) for part in parts)
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += dense(f"{layer}.attn.c_proj", mixed.reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x)))
        x += dense(f"{layer}.mlp.c_proj", hidden)
    return norm("ln_f", x) @ embedding.T
