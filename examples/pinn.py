"""A physics-informed solver for u'' = -u, u(0) = 0, u'(0) = 1, whose solution is sin(t).

One `stable_state.while_loop` runs Adam and then L-BFGS, in 64-bit mode. Its carry holds a
whole Equinox model, and starts from Python scalars.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import stable_state as ss

jax.config.update("jax_enable_x64", True)

END = 3.0


class Carry(NamedTuple):
    step: Any
    model: eqx.nn.MLP
    opt_state: optax.OptState
    key: jax.Array
    losses: jax.Array
    tracked: jax.Array  # the output bias, at each step
    last_finite: eqx.nn.MLP
    stop: Any


def loss(model, times):
    slope = jax.grad(model)
    residual = jax.vmap(jax.grad(slope))(times) + jax.vmap(model)(times)
    return jnp.mean(residual**2) + model(jnp.zeros(())) ** 2 + (slope(jnp.zeros(())) - 1) ** 2


def solve(name, optimizer, model, sample, steps, tolerance):
    tx = ss.stabilize(optimizer)

    def report(step, value):
        jax.debug.print(name + " step {:4d}   loss {:.2e}", step, value)

    def body(c):
        key, subkey = jax.random.split(c.key)
        times = sample(subkey)
        value, grads = ss.value_and_grad(loss)(c.model, times)
        updates, opt_state = tx.update(
            grads, c.opt_state, c.model, value=value, grad=grads, value_fn=lambda m: loss(m, times)
        )
        jax.lax.cond(c.step % (steps // 5) == 0, report, lambda *_: None, c.step, value)
        finite = jnp.isfinite(value)

        def keep_if_finite(new, old):
            return jnp.where(finite, new, old) if eqx.is_array(new) else new

        return Carry(
            step=c.step + 1,
            model=eqx.apply_updates(c.model, updates),
            opt_state=opt_state,
            key=key,
            # This makes the float32 history float64, so the loop starts it that way.
            losses=jnp.where(jnp.arange(steps) == c.step, value, c.losses),
            tracked=c.tracked.at[c.step].set(c.model.layers[-1].bias[0]),
            last_finite=jax.tree.map(keep_if_finite, c.model, c.last_finite),
            stop=~finite | (value < tolerance),
        )

    losses = jnp.full(steps, jnp.nan, jnp.float32)
    tracked = jnp.full(steps, jnp.nan)
    start = Carry(0, model, tx.init(model), jax.random.key(1), losses, tracked, model, False)
    end = ss.while_loop(lambda c: (c.step < steps) & ~c.stop, body, start)
    print(f"{name} stopped after {end.step} steps, at a loss of {end.losses[end.step - 1]:.2e}")
    return end.last_finite


def main():
    model = eqx.nn.MLP("scalar", "scalar", 16, 2, jnp.tanh, key=jax.random.key(0))
    grid = jnp.linspace(0, END, 64)

    def scatter(key):
        return jax.random.uniform(key, (32,), maxval=END)

    model = solve("Adam", optax.adam(5e-3), model, scatter, steps=1000, tolerance=1e-4)
    # A line search needs the same loss from one step to the next.
    model = solve("L-BFGS", optax.lbfgs(), model, lambda _: grid, steps=2000, tolerance=2e-7)
    times = jnp.linspace(0, END, 301)
    error = float(jnp.abs(jax.vmap(model)(times) - jnp.sin(times)).max())
    print(f"largest error against sin(t): {error:.1e}")
    if not error < 1e-3:
        raise SystemExit("the solution is wrong")


if __name__ == "__main__":
    main()
