import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
from support import bf16, f32

import stable_state as ss

HUGE = {"<w>": jax.ShapeDtypeStruct((100_000, 100_000), f32)}


def rows(report):
    return {row.mix: row for row in report}


def test_adam_stalls_in_bf16_and_the_cure_works():
    report = ss.audit(optax.adam(1e-3), HUGE)
    found = rows(report)
    assert found["f32"].sound
    assert (found["bf16"].verdict, found["bf16"].stalls) == ("stable", ("state[0].nu['<w>']",))
    assert found["bf16, f32 grads"].verdict == "drifts"
    assert found["x64: f32, f64 grads"].cure == "stabilize(tx)"
    assert str(report).endswith("recommended: stabilize(tx)")
    assert "&lt;w&gt;" in report._repr_html_()
    assert "<w>" not in report._repr_html_()
    cured = ss.audit(ss.stabilize(optax.adam(1e-3), **report.options), HUGE)
    assert report
    assert not cured
    assert str(cured).endswith("nothing found")


@pytest.mark.slow
def test_nearest_bf16_storage_stalls_whatever_the_parameters():
    tx = ss.stabilize(optax.scale_by_rms(0.999), state_dtype=bf16, rounding="nearest")
    report = ss.audit(tx, jnp.ones(3))
    assert rows(report)["f32"].stalls == ("state.nu",)
    assert report.options == {"state_dtype": bf16}


@pytest.mark.slow
def test_a_wrapped_optimizer_is_judged_on_the_parameters_as_given():
    report = ss.audit(ss.stabilize(optax.adam(1e-3), weights="nearest"), jnp.ones(3))
    assert not rows(report)["bf16"].sound
    assert not report


@pytest.mark.slow
def test_the_first_row_is_the_parameters_as_given():
    params = {"slow": jnp.full(64, 0.05, bf16), "near zero": jnp.full(64, 1e-6, bf16)}
    report = ss.audit(ss.stabilize(optax.adamw(1e-5), state_dtype=bf16, weights="nearest"), params)
    first = report.rows[0]
    assert (first.mix, first.stuck_weights, first.wrong_updates) == (
        "as given",
        ("params['slow']",),
        (),
    )
    assert report.options == {"state_dtype": bf16}
    assert report.bytes["as given"] == 128 * 6 + 16
    assert report.bytes['stabilize(tx, weights="compensated")'] == 128 * 12 + 16
    assert "1,552" in str(report)


@pytest.mark.slow
def test_a_frozen_bf16_base_with_float32_adapters_needs_nothing():
    labels = {"base": "freeze", "adapter": "train"}
    tx = optax.multi_transform({"train": optax.adam(1e-5), "freeze": optax.set_to_zero()}, labels)
    report = ss.audit(tx, {"base": jnp.ones((8, 8), bf16), "adapter": jnp.ones(8)})
    assert (bool(report), report.options) == (False, None)
    assert str(report).endswith("nothing found")


def test_a_crash_and_its_cure():
    found = rows(ss.audit(optax.apply_if_finite(optax.scale(f32(2)), 2), jnp.ones(3)))
    assert (found["bf16"].verdict, found["bf16"].error[:9]) == ("crashes", "TypeError")
    assert found["bf16"].cure.startswith("stabilize(")


def test_a_crash_with_no_cure():
    report = ss.audit(optax.stateless(lambda g, p: 1 / 0), jnp.ones(3))
    assert {(row.verdict, row.cure) for row in report} == {("crashes", "none found")}
    assert "ZeroDivisionError" in str(report)


def test_leaves_global_settings_alone(x64):
    filters = list(warnings.filters)
    assert not ss.audit(ss.stabilize(optax.sgd(0.1)), jnp.ones(3))
    assert jnp.ones(1).dtype == jnp.float64
    assert warnings.filters == filters


def test_shows_progress_when_slow(monkeypatch, capsys):
    monkeypatch.setattr("stable_state._diagnostics.audit._QUIET_SECONDS", 0)
    ss.audit(optax.identity(), jnp.ones(3))
    assert "audit: 13/13" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ss.audit(optax.adam, jnp.ones(2)), "optax optimizer"),
        (lambda: ss.audit(optax.identity(), {}), "no float leaves"),
        (lambda: ss.audit(optax.identity(), jnp.ones(2), loss=jnp.sin), "scalar"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_equal_rows_are_folded():
    report = ss.audit(optax.sgd(0.1), jnp.ones(3))
    assert len(report.rows) == 13
    assert str(report).splitlines()[:3] == ["state    mix", "stable   all 13 mixes", ""]
