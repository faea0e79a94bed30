"""Small scanned models. Each gives its parameters and a loss of `(params, x)`."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

import stable_state as ss

LAYERS, WIDTH = 6, 8


def normal(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape) / 3


X = 3 * normal(0, 4, WIDTH)


def stack(seed, layers=LAYERS):
    return {"w": normal(seed, layers, WIDTH, WIDTH), "b": normal(seed + 1, layers, WIDTH)}


def layer(h, weights):
    return h + jnp.tanh(h @ weights["w"] + weights["b"]), None


def plain(body=layer, **options):
    params = {"in": normal(1, WIDTH, WIDTH), "stack": stack(2)}
    return params, lambda p, x: (lax.scan(body, x @ p["in"], p["stack"], **options)[0] ** 2).mean()


def checkpointed_whole():
    params, loss = plain()
    return params, jax.checkpoint(loss)


def layers_on_axis_1():
    moved = lambda tree: jax.tree.map(lambda w: jnp.swapaxes(w, 0, 1), tree)
    return moved(stack(1)), lambda p, x: (
        lax.scan(jax.checkpoint(layer), x, moved(p))[0] ** 2
    ).mean()


def encoder_and_decoder():
    def loss(p, x):
        memory, _ = lax.scan(layer, x, p["encoder"])
        decoded, _ = lax.scan(lambda h, w: layer(h * jnp.tanh(memory), w), x, p["decoder"])
        return (decoded**2).mean()

    return {"encoder": stack(1), "decoder": stack(3, layers=4)}, loss


def with_dropout():
    def dropping(h, inputs):
        weights, key = inputs
        return layer(h * jax.random.bernoulli(key, 0.8, h.shape), weights)

    keys = lambda: jax.random.split(jax.random.key(0), LAYERS)
    return stack(1), lambda p, x: (
        lax.scan(jax.checkpoint(dropping), x, (p, keys()))[0] ** 2
    ).mean()


def also_used_outside():
    def loss(p, x):
        h, _ = lax.scan(layer, x @ p["w"][2], p)
        return (h**2).mean() + 0.01 * (p["w"] ** 2).sum() + (h @ p["b"].T).mean()

    return stack(1), loss


def of_equinox():
    keys = jax.random.split(jax.random.key(0), LAYERS)
    layers = eqx.filter_vmap(lambda key: eqx.nn.Linear(WIDTH, WIDTH, key=key))(keys)
    body = lambda h, linear: (h + jnp.tanh(jax.vmap(linear)(h)), h.mean())
    return layers, lambda p, x: (lambda h, means: (h**2).mean() + means.sum())(*ss.scan(body, x, p))


def listed(wrap=jax.checkpoint, layers=LAYERS):
    """Layers in a Python loop, between an embedding and a head."""
    body = wrap(lambda h, w: layer(h, w)[0])

    def loss(p, x):
        h = x[:1] + p["embed"][jnp.array([3])]
        for weights in p["layers"]:
            h = body(h, weights)
        return ((h @ p.get("head", p["embed"]).T) ** 2).mean()

    each = [jax.tree.map(lambda w: w[0], stack(2 * i, 1)) for i in range(layers)]
    return {"embed": normal(20, 5, WIDTH), "layers": each, "head": normal(21, 5, WIDTH)}, loss


def tied_and_shared():
    params, loss = listed()
    del params["head"]
    return params, lambda p, x: loss(p | {"layers": [*p["layers"], p["layers"][-2]]}, x)


def listed_under(transform):
    params, loss = listed()
    return params, transform(loss)


def scanned_between_listed():
    params, loss = listed()
    return params | {"stack": stack(30, 2)}, lambda p, x: loss(p, lax.scan(layer, x, p["stack"])[0])


LISTED = {
    "listed": lambda: listed(lambda f: f),
    "listed, remat": listed,
    "tied and shared": tied_and_shared,
    "listed in a jit": lambda: listed_under(jax.jit),
    "listed in a checkpoint": lambda: listed_under(jax.checkpoint),
    "listed and scanned": scanned_between_listed,
}
MODELS = {
    "plain": plain,
    "remat": lambda: plain(jax.checkpoint(layer)),
    "reversed and unrolled": lambda: plain(reverse=True, unroll=4),
    "checkpointed whole": checkpointed_whole,
    "axis 1": layers_on_axis_1,
    "two scans": encoder_and_decoder,
    "dropout": with_dropout,
    "used outside": also_used_outside,
    "equinox": of_equinox,
    **LISTED,
}
