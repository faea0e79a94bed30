"""`memory(on=...)` tells the truth about any step."""

import functools
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec
from jaxlib import xla_client
from plans import GB, plan, shaped
from support import EIGHT_BIT, bf16, f32, mesh_of

import stable_state as ss

FRACTION = "XLA_CLIENT_MEM_FRACTION"
DEPRECATED = "XLA_PYTHON_CLIENT_MEM_FRACTION"
halve = lambda w: w / 2


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


def test_it_names_the_logits_and_what_a_scan_saves():
    def loss(params, x, labels):
        x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])
        logits = (x @ params["head"]).astype(f32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    step = lambda params, *batch: jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, *batch))
    params = {"stack": shaped(40, 512, 512), "head": shaped(512, 150_000)}
    memory = plan(step, params, shaped(8192, 512), shaped(8192, dtype=jnp.int32))
    logits = memory.largest[0]
    assert (logits.type, logits.size) == ("f32[8192,150000]", logits.count * 4 * 8192 * 150_000)
    assert logits.line.number in (line_of(loss, "logits ="), line_of(loss, "optax."))
    (saved,) = [each for each in memory.largest if each.type == "bf16[40,8192,512]"]
    assert (saved.line.file, saved.line.number) == (__file__, line_of(loss, "lax.scan"))
    assert 0.95 * memory.temporary < sum(each.size for each in memory.largest) <= memory.temporary
    for text in str(memory), memory._repr_html_():
        assert f"{saved.count} x bf16[40,8192,512]" in text
        assert f"test_verdicts.py:{saved.line.number}" in text
    assert "labels" not in str(memory)  # Its row is too small to matter.


def test_a_temporary_on_the_host_is_not_among_the_largest():
    def parking(w):
        parked, w = lax.optimization_barrier((jax.device_put(w / 2, jax.memory.Space.Host), w @ w))
        return w + jax.device_put(parked, jax.memory.Space.Device)

    memory = plan(parking, shaped(4096, 4096))
    assert memory.host == 2 * 4096**2
    assert sum(each.size for each in memory.largest) <= memory.temporary


def test_a_file_name_and_a_source_line_stay_text(tmp_path):
    file = tmp_path / '<b>é"l.py'
    file.write_text("step = lambda w: (w @ w) @ w  # <script>")
    names = {}
    exec(compile(file.read_text(), str(file), "exec"), names)
    html = plan(names["step"], shaped(4096, 4096))._repr_html_()
    assert "&lt;b&gt;é&quot;l.py:1" in html and "&lt;script&gt;" in html
    assert "<b>" not in html and "<script>" not in html


@pytest.mark.parametrize(
    ("card", "size", "fraction"), [("A100", 70, 0.85), ("H100", 79, 0.96), ("H200", 120, 0.82)]
)
def test_it_fits_only_in_what_jax_may_allocate(card, size, fraction, monkeypatch):
    judge = lambda: plan(halve, shaped(size * 5000, 100_000), on=card)
    memory = judge()
    assert memory.fits is False and f"This plan needs {FRACTION}={fraction:.2f}" in str(memory)
    monkeypatch.setenv(FRACTION, str(fraction))
    roomy = judge()
    assert roomy.fits and roomy.capacity - roomy.peak >= roomy.margin > 1.6 * GB
    monkeypatch.setenv(FRACTION, str(fraction - 0.01))
    assert not judge().fits


def test_other_fractions(monkeypatch):
    assert "No higher fraction would do" in str(plan(halve, shaped(422_000, 100_000)))
    monkeypatch.setenv(DEPRECATED, ".5")  # JAX would refuse the new name beside it.
    assert f"needs {DEPRECATED}=0.61. Set that and plan again" in str(
        plan(halve, shaped(250_000, 100_000))
    )


@pytest.mark.parametrize(
    ("variable", "text", "kind"),
    [(FRACTION, "most", "number"), ("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "99.5", "integer")],
)
def test_a_limit_that_xla_cannot_read(variable, text, kind, monkeypatch):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=f"{variable} must be a positive {kind}"):
        plan(halve, shaped(2))


def test_the_compiler_rematerializes_for_the_real_limit(monkeypatch):
    def loss(layers, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), layers, x).astype(f32).var()

    step = lambda layers, x: jax.tree.map(jnp.subtract, layers, jax.grad(loss)(layers, x))
    peaks = []
    for fraction in "0.7", "0.8", "0.96":
        monkeypatch.setenv(FRACTION, fraction)
        peaks.append(plan(step, [shaped(1024, 1024)] * 18, shaped(1_800_000, 1024)).peak)
    assert peaks[0] <= peaks[1] < peaks[2] - 5 * GB


def test_the_platform_allocator_has_no_fraction(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    monkeypatch.setenv(FRACTION, "0.5")
    assert plan(halve, shaped(400_000, 100_000)).fits


@pytest.mark.parametrize(("preallocate", "fits"), [("", True), ("true", True), ("false", False)])
def test_a_pool_that_grows_to_the_whole_card(preallocate, fits, monkeypatch):
    """This is the default from JAX 0.12.2 on. Older releases get its options."""
    options = xla_client.generate_pjrt_gpu_plugin_options
    growing = lambda: options() | {"memory_fraction_policy": "0.75+"}
    if jax.__version_info__ < (0, 12, 2):
        monkeypatch.setattr(xla_client, "generate_pjrt_gpu_plugin_options", growing)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", preallocate)
    assert plan(halve, shaped(400_000, 100_000)).fits is fits
    too_large = plan(halve, shaped(415_000, 100_000))
    assert not too_large.fits and FRACTION not in str(too_large)


def test_an_array_that_the_step_closes_over():
    base = jnp.asarray(np.random.default_rng(0).normal(size=(1024, 1024)), f32)
    memory = plan(lambda x: jax.jit(lambda x: x @ base)(x) @ base, shaped(8, 1024, dtype=f32))
    assert memory.constants == base.nbytes < memory.peak < 2.1 * base.nbytes + memory.temporary


def logging(w):
    jax.debug.print("{}", w.sum(), ordered=True)
    return lax.scan(lambda c, x: (jax.debug.callback(print, x.max()) or c, x / 2), 0, w)[1]


STEPS = {
    "debug.print": lambda w: jax.debug.print("{}", w.sum()) or w / 2,
    "ordered, and in a loop": logging,
    "error_if": lambda w: eqx.error_if(w, w.sum() < 0, "negative") / 2,
    "check_values": lambda w: ss.cast_like(w * f32(2), w, check_values=True),
    "pure_callback": lambda w: jax.pure_callback(np.sin, w, w),
    "io_callback": lambda w: w * io_callback(np.sin, w[0, 0], w[0, 0], ordered=True),
    "cudnn": lambda w: jax.nn.dot_product_attention(w, w, w, implementation="cudnn"),
    "a Ref": lambda w: jax.ref.swap(jax.new_ref(w), ..., w / 2) + 1,
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_with(name):
    assert 4e6 < plan(STEPS[name], shaped(2, 1024, 8, 128)).peak < 2e7


def test_cudnn_attention_holds_no_scores():
    def step(w, implementation):
        attend = lambda w: jax.nn.dot_product_attention(w, w, w, implementation=implementation)
        return w - jax.grad(lambda w: (attend(w) ** 2).sum())(w)

    w = shaped(1, 8192, 8, 128)
    cudnn, xla = (plan(lambda w, way=way: step(w, way), w).temporary for way in ("cudnn", "xla"))
    assert 3 * 2 * w.size <= cudnn < xla / 20


def test_the_options_of_jit_and_keyword_arguments():
    def step(w, unused, name, *, scale, power):
        return (w * scale) ** power

    def memory(**options):
        jitted = jax.jit(step, static_argnames=["name", "power"], donate_argnums=0, **options)
        w = shaped(1000, 1000)
        return ss.memory(jitted, w, w, "text", on="H100", scale=shaped(1000), power=2)

    assert memory().parts == {"w": 2e6, "scale": 2000}
    hiding = {"xla_gpu_enable_latency_hiding_scheduler": True}
    assert memory(keep_unused=True, compiler_options=hiding).peak == 4_002_000
    with pytest.raises(Exception, match="xla_no_such_option"):
        memory(compiler_options={"xla_no_such_option": True})


def test_a_ref_is_an_argument_that_is_updated_in_place():
    ref = jax.new_ref(jnp.ones((1000, 1000)))
    step = lambda ref: jax.ref.set(ref, ..., ref[...] / 2)
    assert ss.memory(jax.jit(step), ref, on="H100").peak == 4e6
    with pytest.raises(ValueError, match=r"closes over a Ref of float32\[1000, 1000\]"):
        ss.memory(lambda: step(ref), on="H100")


def on_four_gpus(x):
    mesh = jax.sharding.AbstractMesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    return x.update(sharding=NamedSharding(mesh, PartitionSpec("d")))


@pytest.mark.parametrize("name", ["debug.print", "error_if", "cudnn"])
def test_a_step_on_an_abstract_mesh_with(name):
    most = 4e7 if name == "error_if" else 1.5e7  # A callback's results are whole on each device.
    assert 4e6 < plan(STEPS[name], on_four_gpus(shaped(8, 1024, 8, 128))).peak < most


def test_what_needs_the_real_devices_is_refused():
    step = custom_partitioning(halve)
    step.def_partition(partition=print, sharding_rule="i -> i")
    w = shaped(4).update(sharding=NamedSharding(mesh_of(), PartitionSpec("d")))
    with pytest.raises(ValueError, match="call memory without `on`"):
        plan(lambda w: step(w), w)


ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))


@pytest.mark.parametrize(
    ("bare", "options", "dtype", "state_bytes"),
    [
        (ADAMW, {}, f32, 8),
        (optax.apply_if_finite(ADAMW, 3), {}, bf16, 8),
        (ADAMW, EIGHT_BIT | {"weights": "compensated"}, bf16, 3),
    ],
)
def test_offloaded_state_is_fetched_one_parameter_at_a_time(bare, options, dtype, state_bytes):
    tx, params = ss.stabilize(bare, **options), [shaped(8192, 8192, dtype=dtype)] * 8

    def placed(tree, kind="device"):
        mesh = jax.sharding.Mesh(mesh_of().devices[:1], ("d",))
        kind_of = lambda x: kind if x.ndim > 1 else "device"
        sharding = lambda x: NamedSharding(mesh, PartitionSpec(), memory_kind=kind_of(x))
        return jax.tree.map(lambda x: x.update(sharding=sharding(x)), tree)

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    state = placed(jax.eval_shape(tx.init, params), "pinned_host")
    memory = plan(step, (placed(params), state), placed(params))
    size = state_bytes * 8 * 8192**2
    assert size <= memory.host < 1.01 * size
    assert memory.temporary < 0.3 * size, memory
    assert sum(memory.parts.values()) == memory.arguments < size / state_bytes * 8 + 0.01 * GB
    assert "host memory" in str(memory)


def test_offloaded_state_has_to_fit_in_pinned_memory(monkeypatch):
    variable = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
    mesh = jax.sharding.Mesh(mesh_of().devices[:1], ("d",))
    host = NamedSharding(mesh, PartitionSpec(), memory_kind="pinned_host")
    state = [shaped(2**15, 2**14).update(sharding=host)] * 70  # 70 GiB
    tx = ss.stabilize(optax.trace(0.9), weights="nearest")
    state, grads = optax.TraceState(state), shaped(2**15, 2**14)
    judge = lambda: plan(lambda state, g: tx.update([g] * 70, state)[1], state, grads)
    monkeypatch.delenv(variable, raising=False)
    memory = judge()
    assert not memory.fits and f"set {variable}=72" in str(memory)
    monkeypatch.setenv(variable, "72")
    assert judge().fits


def test_arrays_that_are_committed_to_one_device():
    tx = ss.stabilize(optax.adam(0.1))
    w = jax.device_put(jnp.ones((512, 512)), jax.devices()[0])
    assert ss.memory(jax.jit(halve, out_shardings=w.sharding), w, on="H100").peak == 2 * w.nbytes
    state = jax.device_put(tx.init(w), w.sharding.with_memory_kind("pinned_host"))
    memory = ss.memory(jax.jit(tx.update, donate_argnums=1), w, state, w, on="H100")
    assert 2 * w.nbytes <= memory.host < 2.1 * w.nbytes
