import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest
from support import bf16, compilations, distance_to_two, eager_and_jit, f32, i32, mesh_of, put

import stable_state as ss
from stable_state.testing import (
    assert_carry_invariant,
    assert_compiles_once,
    assert_state_invariant,
)


def test_traces_without_computing():
    huge = jax.ShapeDtypeStruct((1 << 20, 1 << 20), f32)
    with compilations() as compiled:
        assert_carry_invariant(lambda c, x: (c + x, "aux"), huge, huge, has_aux=True)
        assert_state_invariant(optax.adam(0.1), {"w": huge})
    assert not compiled


@pytest.mark.parametrize(
    ("carry", "step", "message"),
    [
        (bf16(0), lambda c: c + f32(1), r"bfloat16\[\] -> float32\[\]\n.*test_assertions.py"),
        (0.0, lambda c: c + f32(1), "weak type"),
        (f32(0), lambda c: 1.0, "weak type"),
        ({"a": None}, lambda c: {"a": 1}, "structure"),
        (f32(0), lambda c: (c, 1), "has_aux=True"),
        ((bf16(0), bf16(0)), lambda c: (c[0] * f32(1), c[0]), r"carry\[1\].*on step 2"),
        (jnp.ones(2), lambda c: c @ jnp.ones((2, 3)), r"float32\[2\] -> float32\[3\]"),
    ],
)
def test_carry_drift(carry, step, message):
    with pytest.raises(AssertionError, match=message):
        assert_carry_invariant(step, carry)


def test_drift_that_only_the_second_call_makes():
    scales = itertools.chain([1], itertools.repeat(f32(1)))
    with pytest.raises(AssertionError, match="on step 2"):
        assert_carry_invariant(lambda c: c * next(scales), bf16(1))


def test_state_drift():
    w = jnp.ones(2, bf16)
    with pytest.raises(AssertionError, match=r"state\[0\].mu(.|\n)*argument grads"):
        assert_state_invariant(optax.adam(0.1), w, jnp.ones(2))
    assert_state_invariant(ss.stabilize(optax.adam(0.1)), w, jnp.ones(2))


@pytest.mark.parametrize(
    ("carry", "step"),
    [
        (0.0, lambda c: c + f32(1)),
        (0, lambda c: c + bf16(1)),
        (f32(0), lambda c: 1.0),
        (0.0, lambda c: i32(1)),
        (bf16(0), lambda c: c + f32(1)),
        ((0, 0), lambda c: (c[0] + c[1], c[1] + f32(1))),
        (0.0, lambda c: c + jnp.ones(2)),
        (None, lambda c: 1.0),
    ],
)
def test_without_weak_types_a_step_passes_if_scan_accepts_it(carry, step):
    with pytest.raises(AssertionError) as caught:
        assert_carry_invariant(step, carry)
    try:
        jax.lax.scan(lambda c, _: (step(c), None), carry, length=2)
    except TypeError:
        assert "check_weak_types" not in str(caught.value)
        with pytest.raises(AssertionError, match="->"):
            assert_carry_invariant(step, carry, check_weak_types=False)
    else:
        assert "check_weak_types=False" in str(caught.value)
        assert_carry_invariant(step, carry, check_weak_types=False)


def test_what_lax_refuses_is_not_buried_under_weak_types():
    step = lambda c: jax.tree.map(lambda x: x * f32(2), c)
    carry = {"many": [0.0] * 30, "one": bf16(0)}
    with pytest.raises(AssertionError, match=r"31 places\n\n  carry\['one'\].*\n.*promoted at"):
        assert_carry_invariant(step, carry)
    with pytest.raises(AssertionError, match=r"1 place\n\n  carry\['one'\]"):
        assert_carry_invariant(step, carry, check_weak_types=False)


def test_a_recompile_is_seen_after_jax_has_cleared_its_listeners():
    code = """if True:
        import gc, jax, jax.numpy as jnp, pytest, stable_state as ss
        gc.disable()  # What an error left in a cycle then stays, as it may by chance.
        for _ in range(2):
            step, w = lambda w: w * jnp.float32(2), jnp.ones(3, jnp.bfloat16)
            with pytest.raises(AssertionError, match="compiled again"):
                ss.testing.assert_compiles_once(step, w)
            jax.monitoring.clear_event_listeners()
            watched = ss.watch(jax.jit(step), on_drift="raise")
            with pytest.raises(ss.DriftError):
                watched(watched(w))
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_state_with_extra_arguments():
    w = jnp.ones(2)
    extra = {"value": f32(1), "grad": w, "value_fn": distance_to_two}
    with pytest.raises(AssertionError, match="weak"):
        assert_state_invariant(optax.lbfgs(), w, **extra)
    assert_state_invariant(optax.lbfgs(), w, check_weak_types=False, **extra)
    assert_state_invariant(ss.stabilize(optax.lbfgs()), w, **extra)


def test_default_gradients():
    lookahead = optax.lookahead(optax.adam(0.1), 2, 0.5)
    assert_state_invariant(lookahead, optax.LookaheadParams.init_synced(jnp.ones(2)))
    assert_state_invariant(ss.stabilize(optax.adam(0.1)), {"w": jnp.ones(2), "n": i32(1)})


@eager_and_jit
@pytest.mark.parametrize(
    ("start", "change", "cause"),
    [
        (bf16(0), lambda x: x + f32(1), "dtype"),
        (0.0, lambda x: x + f32(1), "weak type"),
        (f32(0), lambda x: x + jnp.ones(2), "shape"),
    ],
)
def test_compiles_twice(wrap, start, change, cause):
    step = wrap(lambda c: {"x": change(c["x"])})
    for _ in range(2):  # the second time, a jitted step has both programs in its cache
        with pytest.raises(AssertionError, match=rf"carry's {cause}\n\n  carry\['x'\]"):
            assert_compiles_once(step, {"x": start})


def test_compiles_twice_for_a_committed_neighbour():
    carry = {"w": jax.device_put(jnp.ones(2), jax.devices()[1]), "n": i32(0)}
    with pytest.raises(AssertionError, match=r"placement\n\n  carry\['n'\]"):
        assert_compiles_once(lambda c: jax.tree.map(lambda x: x + 1, c), carry)


def test_compiles_once_runs_real_steps():
    seen = []

    def step(carry, x):
        jax.debug.callback(lambda n: seen.append(int(n)), carry["n"])
        return {"n": carry["n"] + x, "f": carry["f"]}, "aux"

    assert_compiles_once(step, {"n": 0, "f": jnp.tanh}, 2, has_aux=True, steps=4)
    jax.effects_barrier()
    assert seen == [0, 2, 4, 6]


def test_compiles_once_consumes_nothing():
    carry, x = jnp.ones(4), jnp.ones(4)
    step = jax.jit(lambda c, x: (c + x, x * 2), donate_argnums=(0, 1))
    assert_compiles_once(step, carry, x, has_aux=True)
    assert (carry + x).tolist() == [2] * 4


def test_bad_input():
    with pytest.raises(ValueError, match="at least 2"):
        assert_compiles_once(jnp.sin, 1.0, steps=1)
    with pytest.raises(TypeError, match="pass arrays"):
        assert_compiles_once(jnp.sin, jax.ShapeDtypeStruct((), f32))
    with pytest.raises(TypeError, match="optax optimizer"):
        assert_state_invariant(optax.adam, 1.0)


@pytest.mark.parametrize(
    "fail",
    [
        lambda: assert_carry_invariant(lambda c: c + 0.5, i32(0)),
        lambda: assert_carry_invariant(lambda c: (c, c), i32(0)),
        lambda: assert_state_invariant(optax.trace(0.9), bf16(0), f32(0)),
        lambda: assert_compiles_once(lambda c: c + 0.5, i32(0)),
    ],
)
def test_own_frames_are_hidden_from_pytest(fail):
    with pytest.raises(AssertionError) as caught:
        fail()
    assert {str(entry.path) for entry in caught.traceback.filter(caught)} == {__file__}


@pytest.mark.slow
def test_importing_does_not_import_pytest_or_touch_a_device():
    code = (
        "import sys, jax, stable_state; stable_state.testing; assert 'pytest' not in sys.modules;"
        "jax.config.update('jax_num_cpu_devices', 2)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_jitted_helper_does_not_hide_a_counter_that_moves():
    w, halve = put(jnp.ones(8), mesh_of(), "d"), jax.jit(lambda w: w / 2)
    with pytest.raises(AssertionError, match="placement"):
        ss.testing.assert_compiles_once(lambda c: (halve(c[0]), c[1] + 1), (w, jnp.int32(0)))
