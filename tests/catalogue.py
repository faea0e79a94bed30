"""Every optimizer and wrapper that the installed optax has."""

import inspect

import jax.numpy as jnp
import optax
from optax import contrib
from support import LINE_SEARCH, training_step

RATE = 0.01

_BY_RATE = {
    optax: "adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage "
    "lamb lars lion nadam nadamw novograd optimistic_adam_v2 optimistic_gradient_descent radam "
    "rmsprop rprop sign_sgd signum sm3 yogi",
    contrib: "acprop ademamix adopt dadapt_adamw dog dowg galore madgrad momo momo_adam muon "
    "prodigy schedule_free_adamw schedule_free_sgd simplified_ademamix sophia",
}

# The extra arguments that `update` needs, by the start of the optimizer's name.
_KEYWORDS = {
    "lbfgs": LINE_SEARCH,
    "momo": ("value",),
    "polyak": ("value",),
    "reduce_on": ("value",),
    "sophia": ("obj_fn",),
}


def _then(*transforms):
    return lambda rate: optax.chain(optax.adam(rate), *transforms)


def _around(wrapper, *args):
    return lambda rate: wrapper(optax.adam(rate), *args)


def _noisy_sgd(rate):
    keyword = "key" if "key" in inspect.signature(optax.noisy_sgd).parameters else "seed"
    return optax.noisy_sgd(rate, **{keyword: 0})


OPTIMIZERS = {
    name: getattr(module, name)
    for module, names in _BY_RATE.items()
    for name in names.split()
    if hasattr(module, name)
} | {
    "apply_every": _then(optax.apply_every(2)),
    "apply_if_finite": _around(optax.apply_if_finite, 5),
    "centered_rmsprop": lambda rate: optax.rmsprop(rate, centered=True),
    "cocob": lambda _: contrib.cocob(),
    "conditionally_mask": _around(optax.conditionally_mask, lambda n: n != 1),
    "conditionally_transform": _around(optax.conditionally_transform, lambda n: n != 1),
    "debiased_rmsprop": lambda rate: optax.rmsprop(rate, bias_correction=True),
    "distance_over_gradients": lambda _: optax.scale_by_distance_over_gradients(
        1e-3, global_scale=-1.0
    ),
    "ema": _then(optax.ema(0.5)),
    "flatten": _around(optax.flatten),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam),
    "lbfgs": lambda _: optax.lbfgs(),
    "lbfgs_backtracking": lambda _: optax.lbfgs(
        linesearch=optax.scale_by_backtracking_linesearch(8, store_grad=True)
    ),
    "masked": _around(optax.masked, {"kernel": True, "bias": False}),
    "mechanize": _around(contrib.mechanize),
    "momentum": lambda rate: optax.sgd(rate, momentum=0.9),
    "multi_steps": _around(optax.MultiSteps, 2),
    "noisy_sgd": _noisy_sgd,
    "polyak_sgd": lambda rate: optax.polyak_sgd(scaling=rate),
    "reduce_on_plateau": _then(contrib.reduce_on_plateau(accumulation_size=50)),
    "sam": _around(contrib.sam, optax.sgd(RATE)),
}


def parameters(dtype):
    kernel = jnp.linspace(-1, 1, 6).reshape(3, 2)
    return {"kernel": kernel.astype(dtype), "bias": jnp.array([0.25, -0.5]).astype(dtype)}


def keywords_of(name):
    return next((k for prefix, k in _KEYWORDS.items() if name.startswith(prefix)), ())


def step_of(name, tx, loss, grad_dtype):
    return training_step(tx, loss, grad_dtype, keywords_of(name))
