"""`fuse_backward` saves the gradients' memory on an H100, and never costs any."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from plans import GB, plan, shaped
from support import EIGHT_BIT, bf16, f32

import stable_state as ss

WIDTH = 2048
ADAMW = optax.adamw(1e-5)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)


def temporaries(tx, layers, tokens, dtype=bf16, remats=True, scans=False, gpus=1, ties=False):
    """Returns the bytes fused and unfused, in units of one layer's bf16 gradient on one GPU."""
    mesh = AbstractMesh((gpus,), ("d",), axis_types=(AxisType.Auto,))
    rows = NamedSharding(mesh, PartitionSpec("d"))
    pin = lambda x: lax.with_sharding_constraint(x, rows) if gpus > 1 else x
    layer = lambda x, w: pin(x + pin(jax.nn.gelu(x @ w[0].astype(bf16))) @ w[1].astype(bf16))
    layer = jax.checkpoint(layer) if remats else layer

    def loss(params, x):
        if scans:
            return (lax.scan(lambda x, w: (layer(x, w), None), x, params)[0].astype(f32) ** 2).sum()
        for weights in params + params[:1] * ties:
            x = layer(x, weights)
        return (x.astype(f32) ** 2).sum()

    def step(carry, x):
        updates, state = tx.update(jax.grad(loss)(carry[0], x), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    shapes = (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
    params = [[shaped(*shape, dtype=dtype) for shape in shapes]] * layers
    if scans:
        params = [shaped(layers, *shape, dtype=dtype) for shape in shapes]
    arguments = (params, jax.eval_shape(tx.init, params)), shaped(tokens, WIDTH)
    if gpus > 1:
        whole = NamedSharding(mesh, PartitionSpec())
        place = lambda x: x.update(sharding=rows if x.ndim == 2 else whole)
        arguments = jax.tree.map(place, arguments)
    return [plan(f, *arguments).temporary / (16 * WIDTH**2) for f in (ss.fuse_backward(step), step)]


@pytest.mark.parametrize(
    ("tx", "options"),
    [
        (CLIPPED, {"remats": False}),
        (CLIPPED, {"ties": True}),
        (optax.apply_if_finite(CLIPPED, 3), {"dtype": f32}),
        (optax.MultiSteps(CLIPPED, 4), {"dtype": f32}),
        (ss.stabilize(CLIPPED, **EIGHT_BIT), {}),
    ],
    ids=["no checkpoints", "shared", "skipping", "accumulating", "8bit"],
)
def test_layers_in_a_python_loop(tx, options):
    fused, usual = temporaries(tx, 8, 256, **options)
    # Without checkpoints, a weight that was updated too soon would be copied, and take half a unit.
    assert fused < (3 if options.get("remats", True) else 2.4) and usual > 7


def test_fsdp():
    fused, usual = temporaries(CLIPPED, 24, 256, gpus=4)
    assert fused < usual - 24 / 4 / 2


@pytest.mark.parametrize(
    ("tx", "layers", "tokens", "options"),
    [
        (CLIPPED, 2, 256, {"scans": True, "dtype": f32}),
        (CLIPPED, 4, 16384, {"scans": True, "remats": False}),
        (CLIPPED, 4, 256, {"remats": False, "dtype": f32}),
        (CLIPPED, 4, 4096, {"remats": False}),
        (ADAMW, 4, 256, {}),
    ],
    ids=["two layers", "saved by a scan", "saved casts", "saved activations", "nothing waits"],
)
def test_it_never_costs_memory(tx, layers, tokens, options):
    fused, usual = temporaries(tx, layers, tokens, **options)
    assert fused <= 1.01 * usual


def test_the_logits_are_not_held_for_the_second_pass():
    def loss(params, x):
        for w in params["layers"]:
            x = jax.checkpoint(lambda x, w: x + jnp.tanh(x @ w))(x, w)
        return jax.nn.logsumexp((x @ params["head"]).astype(f32), -1).sum()

    def step(params, x):
        updates, _ = optax.clip_by_global_norm(1.0).update(jax.grad(loss)(params, x), ())
        return optax.apply_updates(params, updates)

    params = {"layers": [shaped(8192, 8192)] * 16, "head": shaped(8192, 32768)}
    fused, usual = (plan(f, params, shaped(2048, 8192)) for f in (ss.fuse_backward(step), step))
    assert fused.temporary < usual.temporary - 1.2 * GB
    assert fused.compiled.as_text().count("2048,32768]") <= usual.compiled.as_text().count(
        "2048,32768]"
    )


def test_nnx_scan_with_nnx_remat_holds_no_copy_of_the_weights():
    def create():
        linear = lambda _: nnx.Linear(4096, 4096, param_dtype=bf16, rngs=nnx.Rngs(0))
        layers = nnx.vmap(linear)(jnp.arange(32))
        return layers, nnx.Optimizer(layers, ss.stabilize(CLIPPED, **EIGHT_BIT), wrt=nnx.Param)

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    @nnx.remat
    def forward(x, layer):
        return jnp.tanh(layer(x))

    def step(layers, optimizer, x):
        optimizer.update(layers, nnx.grad(lambda m: forward(x, m).astype(f32).sum())(layers))

    jitted = nnx.jit(ss.fuse_backward(step), donate_argnums=(0, 1))
    memory = ss.memory(jitted, *nnx.eval_shape(create), shaped(64, 4096), on="H100")
    assert memory.temporary < 0.25 * memory.parts["layers"]


def test_equal_leaves_get_a_kernel_each():
    """Merged kernels would be compiled separately, and hold several gradients at once."""
    tx, params = ss.stabilize(ADAMW, **EIGHT_BIT), [shaped(1024, 4096)] * 3

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    text = plan(step, (params, jax.eval_shape(tx.init, params)), params).compiled.as_text()
    results = [
        x.partition(" fusion(")[0]
        for x in text.partition("\nENTRY")[2].splitlines()
        if " fusion(" in x
    ]
    assert [x.count("s8[1024,4096]") for x in results if "s8[1024,4096]" in x] == [1, 1, 1]
