import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import assert_close, assert_same_bits, bf16, eager_and_jit, f32, i32, operations

import stable_state as ss


class Box(eqx.Module):
    content: object
    label: str = eqx.field(static=True)


def test_the_same_program_as_jax():
    loss, w = lambda w: jnp.sum(jnp.sin(w["a"]) * w["b"]), {"a": jnp.ones(2), "b": 2.0}
    assert operations(ss.grad(loss), w) == operations(jax.grad(loss), w)
    assert_same_bits(ss.value_and_grad(loss)(w), jax.value_and_grad(loss)(w))


def test_containers_and_static_fields_survive():
    skipped = [i32(1), True, jax.random.key(0), jnp.tanh, "text"]
    model = Box({"inner": Box((bf16(3), skipped), "in")}, "out")
    gradient = ss.grad(lambda m: m.content["inner"].content[0].astype(f32) ** 2)(model)
    assert eqx.tree_equal(gradient, Box({"inner": Box((bf16(6), [None] * 5), "in")}, "out"))


def test_a_custom_vjp_that_returns_another_dtype():
    @jax.custom_vjp
    def identity(x):
        return x

    identity.defvjp(lambda x: (x, None), lambda _, g: (2 * g.astype(f32),))
    assert_same_bits(jax.jit(ss.grad(identity))(bf16(1)), bf16(2))


def test_argnums_keywords_and_aux():
    def loss(a, b, c, *, scale):
        return scale * a * b * c, {"a": a + 1, "tag": "text"}

    (value, aux), (dc, da) = ss.value_and_grad(loss, (-1, 0), True)(2.0, 3.0, 5.0, scale=10)
    assert (value, aux, dc, da) == (300, {"a": 3, "tag": "text"}, 60, 150)
    assert ss.grad(loss, 1, has_aux=True)(2.0, 3.0, 5.0, scale=1)[0] == 10


def test_composes_with_transformations():
    assert_close(jax.vmap(ss.grad(ss.grad(lambda x: x**3)))(jnp.array([1.0, 2.0])), [6, 12])


@pytest.mark.parametrize("wide", [False, True])
def test_lifted_integers_take_the_dtype_of_the_loss(wide, request):
    if wide:
        request.getfixturevalue("x64")
    params = {"n": jnp.array([2, 3], i32), "w": jnp.array([0.5, 4], f32), "on": True}
    lifted = ss.value_and_grad(lambda p: jnp.sum(p["n"] * p["w"]), integers="lift")
    for value, gradient in lifted(params), jax.jit(lifted)(params):
        assert_same_bits(value, f32(13))
        assert_same_bits(gradient, {"n": params["w"], "w": jnp.array([2, 3], f32), "on": None})


def test_lifting_an_all_integer_loss():
    assert_same_bits(ss.grad(lambda n: n * n, integers="lift")(i32(3)), f32(6))


@eager_and_jit
def test_lifting_warns_if_it_rounds(wrap):
    with pytest.warns(ss.PrecisionWarning, match=r"args\[0\]"):
        wrap(ss.grad(lambda n: n * bf16(2), integers="lift"))(i32(257))


def test_jaxs_own_keywords():
    assert_close(ss.grad(lambda z: z * z, holomorphic=True)(1j), 2j)
    loss, params = lambda p: p["w"] * p["n"], {"w": f32(2), "n": i32(3)}
    assert not ss.diff(
        ss.grad(loss, allow_int=True)(params), jax.grad(loss, allow_int=True)(params)
    )
    with pytest.raises(NotImplementedError, match="reduce_axes"):
        ss.grad(loss, reduce_axes=("d",))
    assert set(inspect.signature(jax.grad).parameters) - {"with_logs"} <= set(
        inspect.signature(ss.grad).parameters
    )
    if "with_logs" in inspect.signature(jax.grad).parameters:
        assert ss.grad(jnp.sin, with_logs=True)(0.0) == jax.grad(jnp.sin, with_logs=True)(0.0)


@eager_and_jit
def test_aux_leaks_no_tracer(wrap):
    with jax.checking_leaks():
        assert wrap(ss.grad(lambda x: (x * x, {"x": x + 1}), has_aux=True))(3.0) == (6, {"x": 4})


def test_the_settings_of_equinoxs_layers_have_no_gradient():
    layer, x = eqx.nn.MultiheadAttention(2, 4, key=jax.random.key(0)), jnp.eye(3, 4)
    loss = lambda m: m[1](m[0](x, x, x)).sum()
    model = layer, eqx.nn.PReLU()  # its slope is weakly typed, and a parameter
    assert_same_bits(ss.grad(loss, integers="lift")(model), eqx.filter_grad(loss)(model))


def test_a_python_float_in_the_users_module_has_one_and_warns_once():
    gradient = ss.grad(lambda box: box.content**2)
    with pytest.warns(ss.DriftWarning, match=r"args\[0\]\.content.*static=True") as caught:
        assert [gradient(Box(3.0, "")).content for _ in range(2)] == [6, 6]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ss.grad(jnp.sin, integers="round"), "integers must be 'skip' or 'lift'"),
        (lambda: ss.grad(3), "fun must be callable"),
        (lambda: ss.grad(jnp.sin, "a"), "argnums must be"),
        (lambda: ss.grad(jnp.sin, 1)(1.0), "out of range"),
        (lambda: ss.grad(lambda x: (x, x))(1.0), "pass has_aux=True"),
        (lambda: ss.grad(jnp.sin, has_aux=True)(1.0), r"must return \(loss, aux\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
