import collections
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, bf16, f16, f32, i8, i32, operations, types

import stable_state as ss

Pair = collections.namedtuple("Pair", "left right")
ones = jnp.ones


class Layer(eqx.Module):
    weight: jax.Array
    name: str = eqx.field(static=True)


@pytest.mark.parametrize(
    "leaf",
    [lambda: ones(2), lambda: 1.0, lambda: jax.random.key(0), lambda: jnp.tanh, lambda: "text"],
)
def test_same_type_is_untouched(leaf):
    value = leaf()
    assert ss.cast_like([value], [leaf()])[0] is value


def test_same_type_emits_nothing_even_with_checks():
    tree = {"a": ones(2, bf16), "b": i32(1)}
    assert operations(lambda t: ss.cast_like(t, tree, check_values=True), tree) == []


@pytest.mark.parametrize(
    ("value", "like"),
    [
        (lambda: ones(2), lambda: ones(2, bf16)),
        (lambda: ones(2, bf16), lambda: ones(2, f16)),
        (lambda: ones(2, i32), lambda: ones(2, jnp.uint8)),
        (lambda: True, lambda: i8(0)),
        (lambda: 1, lambda: f32(0)),
        (lambda: f32(1), lambda: jnp.complex64(0)),
        (lambda: 1.0, lambda: f32(0)),
        (lambda: np.ones(2), lambda: ones(2)),
        (lambda: ones(2, f16), lambda: np.zeros(2)),
        (lambda: ones((1, 3)), lambda: ones((3, 1))),
        (lambda: ones(1), lambda: f32(0)),
        (lambda: 1, lambda: ones((2, 3), bf16)),
        (lambda: ones((1, 3)), lambda: ones((2, 3))),
        (lambda: ones(2), lambda: jax.ShapeDtypeStruct((2,), bf16)),
    ],
)
def test_repairs(value, like):
    for cast in ss.cast_like(value(), like()), jax.jit(lambda x: ss.cast_like(x, like()))(value()):
        assert isinstance(cast, jax.Array)
        assert types(cast) == types(like())
        assert_close(cast, 1)


def test_strong_stays_strong_but_is_reported():
    assert not ss.cast_like(f32(1), 0.0).weak_type
    assert [d.changes for d in ss.diff(0.0, f32(1))] == [("weak_type",)]


@pytest.mark.parametrize(
    ("value", "like", "message"),
    [
        (lambda: 0.5, lambda: 0, "fraction"),
        (lambda: 1j, lambda: f32(0), "imaginary"),
        (lambda: 2, lambda: True, "a boolean became an integer"),
        (lambda: ones(3), lambda: ones(2), "shape"),
        (lambda: ones(3), lambda: ones(()), "shape"),
        (lambda: ones((2, 3)), lambda: ones((3, 2)), "shape"),
        (lambda: ones(3), lambda: ones((2, 3)), "shape"),
        (lambda: jax.random.key(0), lambda: jnp.uint32(0), "keys"),
        (lambda: jnp.uint32(0), lambda: jax.random.key(0), "keys"),
        (lambda: jax.random.key(0, impl="rbg"), lambda: jax.random.key(0), "keys"),
        (lambda: np.zeros(2, jax.dtypes.float0), lambda: ones(2), r"-> float0\[2\]"),
        (lambda: jnp.tanh, lambda: jnp.sin, "non-array"),
        (lambda: "b", lambda: "a", "'a' -> 'b'"),
        (lambda: "a", lambda: 1.0, "non-array"),
        (lambda: [1], lambda: (1,), "tuple of 1 -> list of 1"),
        (lambda: (1, 2), lambda: Pair(1, 2), "Pair of 2 -> tuple of 2"),
        (lambda: [1, 2], lambda: [1], "list of 1 -> list of 2"),
        (lambda: {"b": 1}, lambda: {"a": 1}, r"\['a'\] +weak int32\[\] -> absent"),
        (lambda: None, lambda: ones(2), "-> None"),
        (
            lambda: Layer(ones(2), "b"),
            lambda: Layer(ones(2), "a"),
            r"\.name   'a' -> 'b'",
        ),
        (
            lambda: collections.OrderedDict(b=1, a=1),
            lambda: collections.OrderedDict(a=1, b=1),
            "keys ordered",
        ),
    ],
)
def test_refusals(value, like, message):
    with pytest.raises(ss.DriftError, match=message) as caught:
        ss.cast_like({"leaf": value(), "fine": 1}, {"leaf": like(), "fine": 1})
    assert all(d.path.startswith("tree['leaf']") for d in caught.value.drifts)
    assert "fine" not in str(caught.value)


def test_a_python_integer_never_wraps():
    with pytest.raises(OverflowError):
        ss.cast_like(300, i8(0))


def test_an_error_lists_refusals_first_then_counts():
    like = [ones(2, bf16)] * 30 + [i32(0)]
    with pytest.raises(ss.DriftError) as caught:
        ss.cast_like([ones(2)] * 30 + [0.5], like)
    message = str(caught.value)
    assert message.index("tree[30]") < message.index("tree[0]")
    assert message.count("tree[") == 20
    assert "and 11 more" in message
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), len(copy.drifts)) == (message, 31)


def test_structure_and_type_drift_are_listed_together():
    drifts = ss.diff({"a": None, "b": [i32(0)]}, {"a": 1.0, "b": [f32(0)]})
    assert [(d.path, d.changes) for d in drifts] == [
        ("['a']", ("structure",)),
        ("['b'][0]", ("dtype",)),
    ]


@pytest.mark.parametrize("bottom", [lambda: ones(2), lambda: None])
def test_a_tree_nested_200_deep(bottom):
    before, after = ones(2, bf16), bottom()
    for _ in range(200):
        before, after = {"k": before}, {"k": after}
    assert [len(d.keys) for d in ss.diff(before, after)] == [200]
    assert not ss.diff(before, ss.fori_loop(0, 2, lambda _, c: c, before))


@pytest.mark.slow
@pytest.mark.parametrize("after", [0.5, None])
def test_an_error_about_100_000_leaves_is_short(after):
    with pytest.raises(ss.DriftError, match="99,980 more") as caught:
        ss.cast_like([after] * 100_000, [i32(0)] * 100_000)
    assert len(str(caught.value)) < 3000


RANKS = {"bool": 0, "int8": 1, "uint8": 1, "int32": 1, "bfloat16": 2, "float32": 2, "complex64": 3}
SHAPES = [(), (1,), (2,), (1, 2), (2, 1), (2, 2)]
# The shapes that each shape can be given. A table, so that it shares no logic with the code.
REACHES = {
    (): SHAPES,
    (1,): [(), (1,), (2,)],
    (2,): [(2,), (1, 2), (2, 1)],
    (1, 2): [(2,), (1, 2), (2, 1), (2, 2)],
    (2, 1): [(2,), (1, 2), (2, 1), (2, 2)],
    (2, 2): [(2, 2)],
}


class Case:
    def __init__(self, source, target, source_shape, target_shape):
        self.value, self.like = ones(source_shape, source), jnp.zeros(target_shape, target)
        self.differs = (source, source_shape) != (target, target_shape)
        self.allowed = RANKS[source] <= RANKS[target] and target_shape in REACHES[source_shape]


dtypes, shapes = st.sampled_from(list(RANKS)), st.sampled_from(SHAPES)
cases = st.builds(Case, dtypes, dtypes, shapes, shapes) | st.builds(
    lambda dtype, shape: Case("bool", dtype, (), shape), dtypes, shapes
)
trees = st.recursive(
    cases | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(max_size=3), inner, max_size=3)
        | st.builds(Pair, inner, inner)
    ),
    max_leaves=6,
)


@pytest.mark.slow
@settings(max_examples=150)
@given(trees)
def test_random_trees(tree):
    value, like = jax.tree.map(lambda c: c.value, tree), jax.tree.map(lambda c: c.like, tree)
    items = jax.tree.leaves_with_path(tree)
    assert [d.keys for d in ss.diff(like, value)] == [keys for keys, c in items if c.differs]
    if all(case.allowed for _, case in items):
        cast = ss.cast_like(value, like)
        assert types(cast) == types(like)
        assert all(bool(jnp.all(leaf == 1)) for leaf in jax.tree.leaves(cast))
    else:
        with pytest.raises(ss.DriftError) as caught:
            ss.cast_like(value, like)
        refused = [keys for keys, case in items if not case.allowed]
        assert [d.keys for d in caught.value.drifts[: len(refused)]] == refused
