"""Settings ride through a loop. Data does not."""

import dataclasses
import functools
import logging
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from loop_cases import every_loop, with_and_without_jit
from support import assert_close, assert_same_bits, f32, recent_jax

import stable_state as ss


@dataclasses.dataclass
class Box:
    value: object


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Config:
    def __init__(self):
        self.scale, self.table, self.log = 2, np.arange(5.0), logging.getLogger("training")

    @functools.cached_property
    def double(self):
        return 2 * self.scale


@pytest.mark.parametrize(
    "data",
    [
        np.arange(3, dtype=">f4"),
        np.array([1.0, 2, 3], object),
        range(3),
        Box(jnp.ones(3)),
        Box({"x": np.ones(3)}),
    ],
)
def test_data_in_xs_is_not_passed_whole(data):
    with pytest.raises(ss.DriftError, match=r"xs\['data'\]"):
        ss.scan(lambda c, _: (c, None), 0, {"data": data, "rows": jnp.ones(3)})


@every_loop
def test_an_array_that_jax_cannot_type_in_the_carry(loop):
    with pytest.raises(ss.DriftError, match="native numeric dtype"):
        loop(ss, lambda c: c)(np.arange(3, dtype=">f4"))


@every_loop
@with_and_without_jit
@pytest.mark.parametrize("make", [Box, Slotted, lambda value: types.SimpleNamespace(value=value)])
def test_a_mutated_object_is_refused_and_restored(loop, mode, make):
    def step(carry):
        carry[0].value += carry[1]
        return carry

    box = make(0)
    with mode(), pytest.raises(ss.DriftError, match=r"changed in place.*register_dataclass"):
        loop(ss, step)((box, f32(1)))
    assert type(box.value) is int


@every_loop
@pytest.mark.parametrize(
    ("start", "mutate"),
    [
        (list, lambda x: x.append(1)),
        (set, lambda x: x.add(1)),
        (lambda: np.zeros(2), lambda x: x.fill(1)),
    ],
)
def test_a_mutation_deeper_inside(loop, start, mutate):
    with pytest.raises(ss.DriftError, match="changed in place"):
        loop(ss, lambda box: mutate(box.value) or box)(Box(start()))


def test_no_tracer_is_carried_out():
    with pytest.raises(ss.DriftError, match="carry a traced value out"):
        ss.scan(lambda c, x: (c, Box(x)), 0, jnp.ones(2))
    with pytest.raises(ss.DriftError, match="carry a traced value out"):
        ss.cond(True, Box, Box, 1.0)
    with pytest.raises(ss.DriftError, match="register_dataclass"):
        ss.fori_loop(0, 2, lambda i, _: Box(i), Box(0))


@every_loop
def test_an_untouched_config_rides_along(loop):
    def step(carry):
        config, x = carry
        config.log.debug("a step")
        return config, x * config.double + config.table[1]

    config = Config()
    assert loop(ss, step)((config, f32(0))) == (config, 21)
    assert ss.scan(lambda c, x: (c + x[0].scale, x[1]), 0, (config, "tag"), length=2) == (4, "tag")


@recent_jax
@every_loop
@pytest.mark.parametrize("step", [lambda ref: ref, lambda ref: ref[...]])
def test_a_misused_ref_gets_jaxs_own_error(loop, step):
    errors = []
    for module in ss, jax.lax:
        with pytest.raises((TypeError, ValueError), match="Ref") as caught:
            loop(module, step)(jax.new_ref(jnp.ones(2)))
        errors.append(type(caught.value))
    assert errors[0] is errors[1]


@every_loop
@with_and_without_jit
def test_an_unfiltered_attention_layer_in_the_carry(loop, mode):
    layer, x = eqx.nn.MultiheadAttention(2, 4, key=jax.random.key(0)), jnp.eye(3, 4)
    attend = lambda x: layer(x, x, x)
    with mode():
        same, y, count = loop(ss, lambda c: (c[0], c[0](c[1], c[1], c[1]), c[2] + f32(1)))(
            (layer, x, 0)
        )
    assert eqx.tree_equal(same, layer)
    assert_close(y, attend(attend(attend(x))), atol=1e-6)
    assert count == 3


def test_a_scan_over_stacked_layers():
    make = lambda key: eqx.nn.MultiheadAttention(2, 4, key=key)
    keys, x = jax.random.split(jax.random.key(0), 2), jnp.eye(3, 4)
    got, _ = ss.scan(lambda x, layer: (layer(x, x, x), None), x, eqx.filter_vmap(make)(keys))
    for key in keys:
        x = make(key)(x, x, x)
    assert_close(got, x, atol=1e-6)


@every_loop
def test_a_setting_that_lax_can_carry_gives_laxs_result(loop):
    anneal = lambda dropout: eqx.tree_at(lambda d: d.p, dropout, dropout.p / 2)
    assert_same_bits(*(loop(module, anneal)(eqx.nn.Dropout(0.5)) for module in (ss, jax.lax)))


@every_loop
def test_a_python_integer_that_only_fits_uint32(loop):
    assert_same_bits(loop(ss, lambda c: c + 1)(2**31 + 5), jnp.uint32(2**31 + 8))
    assert_same_bits(loop(ss, lambda _: 2**32 - 1)(jnp.uint32(0)), jnp.uint32(2**32 - 1))


class Rate:
    rate = 1.0

    def __call__(self):
        return self.rate


@dataclasses.dataclass(unsafe_hash=True)
class HashedRate:
    rate: float = 1.0


@dataclasses.dataclass(frozen=True)
class Holder:
    inner: object


@pytest.mark.parametrize(
    ("make", "hold", "read"),
    [
        (Rate, lambda config: config, lambda config: config.rate),
        (HashedRate, lambda config: config, lambda config: config.rate),
        (Rate, Holder, lambda holder: holder.inner.rate),
        (Rate, lambda config: config.__call__, lambda method: method()),
        (Rate, lambda config: functools.partial(getattr, config, "rate"), lambda get: get()),
    ],
)
def test_an_object_that_changes_between_calls_is_read_again(make, hold, read):
    config = make()
    held = hold(config)
    advance = lambda carry: (carry[0] + read(carry[1]), carry[1])
    body, row = (lambda c, _: (advance(c), None)), (lambda total, x: (total + read(x[1]), None))
    going, first = (lambda c: c[0] == 0), (lambda c: advance(c)[0])
    for config.rate in 1.0, 10.0:
        results = [
            ss.scan(body, (0.0, held), length=1)[0][0],
            ss.scan(row, 0.0, (jnp.ones(1), held))[0],
            ss.while_loop(going, advance, (0.0, held))[0],
            ss.cond(jnp.array(True), first, first, (0.0, held)),
        ]
        assert results == [config.rate] * 4


def test_functions_classes_modules_and_frozen_values_are_not_traced_again():
    traces = []
    body = lambda carry, _: (traces.append(1) or carry, None)
    statics = jax.nn.relu, jnp.add, jnp.tanh, len, Rate, jnp, "text", Holder(3), jnp.float32
    for _ in range(2):
        ss.scan(body, (jnp.zeros(()), statics), length=1)
    assert len(traces) == 1
