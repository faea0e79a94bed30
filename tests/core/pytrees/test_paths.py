import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import stable_state as ss


def mixed_tree():
    x = jnp.ones(2)  # one object in many places
    return {
        "z": [x, None, [], {}, (x, [x])],
        "a": collections.OrderedDict(b=x, a={2: x, 1: x}),
        "m": eqx.nn.Linear(2, 2, key=jax.random.key(0)),
        "s": (optax.EmptyState(), optax.TraceState(trace=[x]), None),
    }


@pytest.mark.parametrize("every", [1, 2, 3, 7])
def test_drifts_have_the_paths_that_jax_gives(every):
    items, treedef = jax.tree.flatten_with_path(mixed_tree())
    leaves = [x.astype(jnp.bfloat16) if i % every == 0 else x for i, (_, x) in enumerate(items)]
    drifts = ss.diff(mixed_tree(), treedef.unflatten(leaves))
    assert [drift.keys for drift in drifts] == [keys for keys, _ in items[::every]]
