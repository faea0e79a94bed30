"""Will a model fit on H100s? Asks XLA's GPU compiler for its memory plan. No GPU is needed.

    pip install ".[h100]"
    python benchmarks/h100.py                                  # a 7B model on one GPU
    python benchmarks/h100.py --layers 80 --width 8192 --hidden 28672 --gpus 16
    python benchmarks/h100.py --largest                        # how many layers fit

The model is a Llama-style decoder in bfloat16 arithmetic. Its layers are scanned and
rematerialized, and its weights are sharded over all GPUs (FSDP). Nothing is run, so these are the
compiler's plans and not measurements.
"""

import argparse
import collections
import dataclasses
import math
import re
import typing

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

import stable_state as ss

jax.config.update("jax_platforms", "cpu")

f32 = jnp.float32
bf16 = jnp.bfloat16
HEAD_SIZE = 128

CLIPPED_ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))
ACCUMULATING = optax.MultiSteps(CLIPPED_ADAMW, 4)
EIGHT_BIT = {"state_dtype": "8bit"}
BF16_ACCUMULATOR = EIGHT_BIT | {"store": {"acc_grads": bf16}}


def stacked_matrices(params):
    numbers = optax.contrib.MuonDimensionNumbers(1, 2)
    return jax.tree.map(lambda x: numbers if x.ndim == 3 else None, params)


class Setting(typing.NamedTuple):
    """The options are those of `stabilize`."""

    options: dict
    optimizer: optax.GradientTransformation = CLIPPED_ADAMW
    is_fused: bool = False
    weights: type = bf16


SETTINGS = {
    "float32": Setting({}, weights=f32),
    "default": Setting({}),
    "bf16": Setting({"state_dtype": bf16}),
    "8bit": Setting(EIGHT_BIT),
    "8bit-compensated": Setting(EIGHT_BIT | {"weights": "compensated"}),
    "8bit-accumulating": Setting(BF16_ACCUMULATOR, ACCUMULATING),
    "fused": Setting(EIGHT_BIT, is_fused=True),
    "fused-skipping": Setting(EIGHT_BIT, optax.apply_if_finite(CLIPPED_ADAMW, 3), is_fused=True),
    "fused-accumulating": Setting(BF16_ACCUMULATOR, ACCUMULATING, is_fused=True),
    "fused-sgd": Setting({}, optax.sgd(1e-3), is_fused=True),
    "fused-adafactor": Setting({}, optax.adafactor(1e-3), is_fused=True),
    "fused-muon": Setting(
        EIGHT_BIT,
        optax.contrib.muon(1e-3, muon_weight_dimension_numbers=stacked_matrices),
        is_fused=True,
    ),
}


@dataclasses.dataclass(frozen=True)
class Model:
    """The defaults are the sizes of Llama-7B. `tokens` is the number per GPU and step."""

    layers: int = 32
    width: int = 4096
    hidden: int = 11008
    vocabulary: int = 32000
    tokens: int = 1024

    def parameters(self, dtype):
        square = (self.width, self.width)
        up = (self.width, self.hidden)
        block = dict.fromkeys(["query", "key", "value", "out"], square)
        block |= {"gate": up, "up": up, "down": up[::-1]}
        block |= dict.fromkeys(["attention_norm", "mlp_norm"], (self.width,))
        return {
            "embedding": jax.ShapeDtypeStruct((self.vocabulary, self.width), dtype),
            "blocks": {k: jax.ShapeDtypeStruct((self.layers, *v), dtype) for k, v in block.items()},
            "final_norm": jax.ShapeDtypeStruct((self.width,), dtype),
            "unembedding": jax.ShapeDtypeStruct((self.width, self.vocabulary), dtype),
        }

    @property
    def size(self):
        return sum(leaf.size for leaf in jax.tree.leaves(self.parameters(f32)))


def loss(params, tokens, by_example):
    def project(x, weight):
        return jax.lax.with_sharding_constraint(x @ weight.astype(bf16), by_example)

    def normalize(x, scale):
        rms = jnp.sqrt(jnp.mean(jnp.square(x.astype(f32)), -1, keepdims=True) + 1e-6)
        return (x / rms).astype(bf16) * scale.astype(bf16)

    def block(x, w):
        inputs = normalize(x, w["attention_norm"])
        heads = (
            project(inputs, w[name]).reshape(*x.shape[:2], -1, HEAD_SIZE)
            for name in ("query", "key", "value")
        )
        x += project(
            jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape), w["out"]
        )
        inputs = normalize(x, w["mlp_norm"])
        gated = jax.nn.silu(project(inputs, w["gate"])) * project(inputs, w["up"])
        return x + project(gated, w["down"]), None

    embedded = params["embedding"].astype(bf16)[tokens[:, :-1]]
    x = jax.lax.with_sharding_constraint(embedded, by_example)
    x, _ = jax.lax.scan(jax.checkpoint(block), x, params["blocks"])
    logits = project(normalize(x, params["final_norm"]), params["unembedding"]).astype(f32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def sharded(tree, mesh, width):
    """Splits each matrix along its rows. The state needs no other rule than the weights."""

    def place(leaf):
        is_matrix = leaf.ndim == 3 or (leaf.ndim == 2 and leaf.shape[0] >= width)
        spec = PartitionSpec(*[None] * (leaf.ndim - 2), "fsdp") if is_matrix else PartitionSpec()
        return leaf.update(sharding=NamedSharding(mesh, spec))

    return jax.tree.map(place, tree)


def plan(tx, gradient, params, state, batch, is_fused=False):
    def step(params, state, batch):
        updates, state = tx.update(gradient(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    shardings = jax.tree.map(lambda leaf: leaf.sharding, (params, state))
    step = ss.fuse_backward(step) if is_fused else step
    step = jax.jit(step, donate_argnums=(0, 1), out_shardings=shardings)
    return ss.memory(step, params, state, batch, on="H100")


def training_step(setting, model, gpus):
    """Plans the forward pass, the backward pass and the update as one program."""
    tx = ss.stabilize(setting.optimizer, **setting.options)
    mesh = AbstractMesh((gpus,), ("fsdp",), axis_types=(AxisType.Auto,))
    params = model.parameters(setting.weights)
    by_example = NamedSharding(mesh, PartitionSpec("fsdp"))
    tokens = jax.ShapeDtypeStruct((gpus, model.tokens + 1), jnp.int32, sharding=by_example)
    params, state = sharded((params, jax.eval_shape(tx.init, params)), mesh, model.width)
    gradient = jax.grad(lambda params, tokens: loss(params, tokens, by_example))
    return plan(tx, gradient, params, state, tokens, setting.is_fused)


def array_collectives(compiled):
    """Counts the elements that each kind of collective returns, leaving out small vectors."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    totals = collections.Counter()
    for result, kind in re.findall(rf" = (.*?) ({kinds})(?:-start)?\(", compiled.as_text()):
        totals[kind] += sum(size for size, _ in _arrays_in(result) if size > 256)
    return +totals


def traffic(setting):
    """Returns the bytes per parameter that the kernels of a bare AdamW update read and write."""
    tx = ss.stabilize(optax.adamw(1e-5), **setting.options)
    params = [jax.ShapeDtypeStruct((4096, 4096), setting.weights)] * 4
    state = jax.eval_shape(tx.init, params)
    program = plan(tx, lambda _, grads: grads, params, state, params).compiled.as_text()
    size_of = {}
    moved = 0
    for line in program.partition("\nENTRY ")[2].splitlines():
        match = re.search(r"(%\S+) = (.*?) ([a-z-]+)\(([^)]*)\)", line)
        if match is None:
            continue
        name, result, opcode, operands = match.groups()
        size_of[name] = sum(size * width for size, width in _arrays_in(result))
        if opcode in ("conditional", "while"):
            raise ValueError(f"the update contains a {opcode}, whose traffic cannot be counted")
        if opcode in ("fusion", "copy", "custom-call"):
            moved += size_of[name] + sum(map(size_of.get, set(re.findall(r"%[\w.-]+", operands))))
    return moved / sum(leaf.size for leaf in params)


def _arrays_in(hlo_type):
    """Yields the number of elements and the bytes per element of each array in an HLO type."""
    for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", hlo_type):
        bits = 8 if dtype == "pred" else int(re.search(r"\d+", dtype)[0])
        yield math.prod(int(n) for n in shape.split(",") if n), bits / 8


def largest(setting, model, gpus):
    """Returns the model with as many layers as fit. The peak is nearly linear in their number."""

    def with_layers(layers):
        return training_step(setting, dataclasses.replace(model, layers=layers), gpus)

    small = with_layers(16)
    per_layer = (with_layers(32).peak - small.peak) / 16
    layers = 16 + int((small.capacity - small.peak) / per_layer)
    while layers > 0 and not with_layers(layers).fits:
        layers -= 1
    return dataclasses.replace(model, layers=layers) if layers > 0 else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for field in dataclasses.fields(Model):
        parser.add_argument(f"--{field.name}", type=int, default=field.default)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--largest", action="store_true", help="find how many layers fit")
    args = parser.parse_args()
    sizes = {field.name: getattr(args, field.name) for field in dataclasses.fields(Model)}
    if min(args.gpus, *sizes.values()) < 1:
        parser.error("every size must be positive")
    if args.width % HEAD_SIZE or any(
        n % args.gpus for n in (args.width, args.hidden, args.vocabulary)
    ):
        parser.error(
            f"--width must be a multiple of {HEAD_SIZE}, and --width, --hidden and --vocabulary "
            "must be multiples of --gpus"
        )

    model = Model(**sizes)
    print(f"{model.size / 1e9:.2f}B parameters on {args.gpus} x H100")
    for name in args.only:
        setting = SETTINGS[name]
        memory = training_step(setting, model, args.gpus)
        cells = [
            f"{name:20}peak {memory.peak / 1e9:6.1f} GB per GPU",
            f"{memory.peak * args.gpus / model.size:5.2f} bytes per parameter",
            "fits        " if memory.fits else "does not fit",
        ]
        if setting.optimizer is CLIPPED_ADAMW and not setting.is_fused:
            cells.append(f"update moves {traffic(setting):4.1f} bytes per parameter")
        if args.largest:
            most = largest(setting, model, args.gpus)
            cells.append(
                f"largest {most.size / 1e9:.1f}B ({most.layers} layers)" if most else "none fits"
            )
        print("   ".join(cells), flush=True)


if __name__ == "__main__":
    main()
