"""Trains a Flax NNX transformer with 8-bit state on a mesh, saves it, and resumes on another.

    python examples/fsdp.py [--steps 40]

It runs on 8 CPU devices, and needs `pip install ".[integration]"`. The model learns to continue
arithmetic sequences. At the end, the resumed run is compared with one that was never interrupted.
"""

import argparse
import tempfile

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import AxisType, PartitionSpec

import stable_state as ss

jax.config.update("jax_num_cpu_devices", 8)  # Remove this line on real accelerators.

bf16 = jnp.bfloat16
VOCABULARY = 64
WIDTH = 64
HEADS = 4
LAYERS = 2
BATCH = 16
LENGTH = 16


def linear(inputs, outputs, rngs):
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("fsdp", None))
    options = {"use_bias": False, "dtype": bf16, "param_dtype": bf16, "kernel_init": init}
    return nnx.Linear(inputs, outputs, rngs=rngs, **options)


def by_example(x):
    """Splits a batch, or the activations for it, over all the devices."""
    return jax.lax.with_sharding_constraint(x, PartitionSpec(("data", "fsdp")))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.qkv = linear(WIDTH, 3 * WIDTH, rngs)
        self.out = linear(WIDTH, WIDTH, rngs)
        self.up = linear(WIDTH, 4 * WIDTH, rngs)
        self.down = linear(4 * WIDTH, WIDTH, rngs)

    def __call__(self, x):
        qkv = by_example(self.qkv(jax.nn.standardize(x))).reshape(*x.shape[:2], 3, HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x = by_example(x + self.out(by_example(attended.reshape(x.shape))))
        return by_example(x + self.down(jax.nn.gelu(by_example(self.up(jax.nn.standardize(x))))))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = linear(VOCABULARY, WIDTH, rngs)
        self.head = linear(WIDTH, VOCABULARY, rngs)
        stacked = nnx.vmap(Block, transform_metadata={nnx.PARTITION_NAME: None})
        self.blocks = stacked(rngs.split(LAYERS))

    def __call__(self, tokens):
        through = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        x = through(self.embed(jax.nn.one_hot(tokens, VOCABULARY)), self.blocks)
        return self.head(jax.nn.standardize(x)).astype(jnp.float32)


def create():
    """The model, its optimizer, and a moving average of its weights."""
    model = Transformer(nnx.Rngs(0))
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(5e-3))
    tx = ss.stabilize(  # It goes around everything else, gradient accumulation included.
        optax.MultiSteps(inner, every_k_schedule=2), state_dtype="8bit", store={"acc_grads": bf16}
    )
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.clone(model)


def loss_fn(model, tokens):
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def batch(step):
    start, stride = jax.random.randint(jax.random.key(step), (2, BATCH, 1), 0, VOCABULARY)
    return (start + (1 + stride % 2) * jnp.arange(LENGTH + 1)) % VOCABULARY


def train(mesh_shape, steps, folder):
    """Trains up to step `steps`, from the latest checkpoint in `folder`. Returns the last loss."""
    mesh = jax.make_mesh(mesh_shape, ("data", "fsdp"), axis_types=(AxisType.Auto,) * 2)
    with jax.set_mesh(mesh), ocp.CheckpointManager(folder) as checkpoints:
        # Each array of state has its parameter's shape, so it can take that parameter's sharding.
        graph, abstract = nnx.split(nnx.eval_shape(create))
        shardings = nnx.get_named_sharding(abstract, mesh)

        first = checkpoints.latest_step() or 0
        if first:
            target = jax.tree.map(lambda x, s: x.update(sharding=s), abstract, shardings)
            state = checkpoints.restore(first, args=ocp.args.StandardRestore(target))
        else:
            state = jax.jit(lambda: nnx.state(create()), out_shardings=shardings)()

        def train_step(state, step):
            model, optimizer, average = nnx.merge(graph, state)
            loss, grads = nnx.value_and_grad(loss_fn)(model, by_example(batch(step)))
            optimizer.update(model, grads)
            key = jax.random.fold_in(jax.random.key(1), step)
            averaged = ss.incremental_update(nnx.state(model), nnx.state(average), 0.01, key=key)
            nnx.update(average, averaged)
            return nnx.state((model, optimizer, average)), loss

        fused = ss.fuse_backward(train_step)  # Each layer is updated as its gradient arrives.
        train_step = jax.jit(fused, donate_argnums=0, out_shardings=(shardings, None))
        for step in range(first + 1, steps + 1):
            state, loss = jax.block_until_ready(train_step(state, step))
            if step % 5 == 0 or step in (1, steps):
                print(f"mesh {mesh_shape}   step {step:3}   loss {loss:.4f}", flush=True)
        checkpoints.save(steps, args=ocp.args.StandardSave(state))
    return float(loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps
    if steps < 2:
        parser.error("--steps must be at least 2")
    with tempfile.TemporaryDirectory() as folder:
        unbroken = train((1, 8), steps, f"{folder}/unbroken")
        train((1, 8), steps // 2, f"{folder}/interrupted")
        resumed = train((2, 4), steps, f"{folder}/interrupted")
    print(f"final loss: {unbroken:.4f} unbroken, {resumed:.4f} resumed on another mesh")
    # Another mesh sums the gradients in another order, so the last bits differ.
    if abs(resumed - unbroken) > 0.02 * unbroken:
        raise SystemExit("the resumed run does not match the unbroken one")


if __name__ == "__main__":
    main()
