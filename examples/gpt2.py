"""GPT-2 as a function of a dict of arrays, with pretrained weights from Hugging Face."""

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "distilbert/distilgpt2"
LAYERS = 6
HEADS = 12
OUTSIDE_THE_LAYERS = ("wte.weight", "wpe.weight", "ln_f.weight", "ln_f.bias")
IN_EACH_LAYER = [
    f"{part}.{array}"
    for part in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    for array in ("weight", "bias")
]


def tokenizer():
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def pretrained(dtype):
    """Rounded to bfloat16 first, so that a run in either dtype starts from the same values.

    The layers' weights are stacked under "layers", so that the model can scan over them.
    """
    arrays = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def read(name):
        return arrays[f"transformer.{name}"].astype(jnp.bfloat16).astype(dtype)

    params = {name: jnp.asarray(read(name)) for name in OUTSIDE_THE_LAYERS}
    params["layers"] = {
        name: jnp.stack([read(f"h.{number}.{name}") for number in range(LAYERS)])
        for name in IN_EACH_LAYER
    }
    return params


def norm(weights, name, x):
    return jax.nn.standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def dense(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def layer(x, weights):
    parts = jnp.split(dense(weights, "attn.c_attn", norm(weights, "ln_1", x)), 3, axis=-1)
    query, key, value = (part.reshape(*x.shape[:2], HEADS, -1) for part in parts)
    mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
    x += dense(weights, "attn.c_proj", mixed.reshape(x.shape))
    hidden = jax.nn.gelu(dense(weights, "mlp.c_fc", norm(weights, "ln_2", x)))
    return x + dense(weights, "mlp.c_proj", hidden), None


def logits(params, tokens):
    """Computed in float32 whatever the weights' dtype, so that only their storage differs."""
    embedding = params["wte.weight"].astype(jnp.float32)
    x = embedding[tokens] + params["wpe.weight"][: tokens.shape[1]]
    # Without `checkpoint`, the scan would keep a float32 copy of every layer for the gradient.
    x, _ = jax.lax.scan(jax.checkpoint(layer), x, params["layers"])
    return norm(params, "ln_f", x) @ embedding.T
