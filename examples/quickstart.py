"""Training loops that fail with bare optax, and the one line that fixes each."""

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import optax

import stable_state as ss

jax.config.update("jax_enable_x64", True)


def loss(w):
    return jnp.sum((w - jnp.array([1.0, -2.0], w.dtype)) ** 2)


def lbfgs_step(tx):
    def step(carry):
        w, state = carry
        value, grad = jax.value_and_grad(loss)(w)
        updates, state = tx.update(grad, state, w, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(w, updates), state

    return step


def lbfgs_in_checkpointed_scan(tx):
    w = jnp.zeros(2, jnp.float64)
    step = lbfgs_step(tx)
    body = lambda carry, _: (step(carry), None)  # noqa: E731
    (w, _), _ = eqxi.scan(body, (w, tx.init(w)), None, length=10, kind="checkpointed")
    return f"reaches {w.round(6)}"


def lbfgs_under_jit(tx):
    w = jnp.zeros(2, jnp.float64)
    ss.testing.assert_compiles_once(lbfgs_step(tx), (w, tx.init(w)))
    return "compiles once"


def adam_in_scan(tx):
    def body(carry, _):
        w, state = carry
        updates, state = tx.update(jax.grad(loss)(w.astype(jnp.float32)), state, w)
        return (optax.apply_updates(w, updates), state), None

    w = jnp.zeros(2, jnp.bfloat16)
    (w, _), _ = jax.lax.scan(body, (w, tx.init(w)), length=200)
    return f"reaches {w.astype(float).round(1)}"


def compare(title, train, tx):
    print(f"\n{title}")
    try:
        print("  bare optax:   ", train(tx))
    except (TypeError, ValueError, AssertionError) as error:
        print("  bare optax:    FAILS:", str(error).splitlines()[0][:110])
    print("  stabilize(tx):", train(ss.stabilize(tx)))


def fine_tune(tx):
    def body(carry, _):
        w, state = carry
        updates, state = tx.update(jnp.ones_like(w), state, w)
        return (optax.apply_updates(w, updates), state), None

    w = jnp.ones(4096, jnp.bfloat16)
    (w, _), _ = jax.lax.scan(body, (w, tx.init(w)), length=1000)
    return f"moves the weights by {w.astype(float).mean() - 1:.3f}"


if __name__ == "__main__":
    print(f"jax {jax.__version__}, optax {optax.__version__}")
    compare(
        "L-BFGS in 64-bit mode, in Equinox's checkpointed scan\n"
        "(a counter changes width in optax 0.2.4; optax 0.2.9 has fixed that)",
        lbfgs_in_checkpointed_scan,
        optax.lbfgs(),
    )
    compare("L-BFGS under jit", lbfgs_under_jit, optax.lbfgs())
    compare(
        "Adam on bf16 weights with float32 gradients, in lax.scan", adam_in_scan, optax.adam(0.1)
    )
    compare("1,000 steps of 1e-4 on bf16 weights", fine_tune, optax.adam(1e-4))
