"""The runs behind the files in `format_4/`. Changing one means recording it again."""

from pathlib import Path

import jax.numpy as jnp
import optax
from released import runs_3
from released.runs_3 import ADAMW, EIGHT_BIT, Run, own_adam

FOLDER = Path(__file__).parent / "format_4"
RUNS = runs_3.RUNS | {
    "8bit-named-fields": Run(own_adam(), {"store": {"first": "8bit", "second": jnp.bfloat16}}),
    "8bit-float32-weights": Run(ADAMW, {"state_dtype": "8bit"}, jnp.float32),
    "8bit-float16-weights": Run(ADAMW, EIGHT_BIT, jnp.float16),
    "compensated": Run(ADAMW, {"weights": "compensated"}),
    "bf16-state-nearest": Run(ADAMW, {"state_dtype": jnp.bfloat16, "rounding": "nearest"}),
    "sgd": Run(optax.sgd(0.01, 0.9), {}),
}
