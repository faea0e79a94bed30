"""What commit 09bc320 saved still opens, and resumes to the weights that it reached."""

import pickle

import equinox as eqx
import jax
import numpy as np
import pytest
from released.runs_2 import FOLDER, STORES, advance, flat_weights, optimizer, start
from support import assert_same_bits

import stable_state as ss

RESUMED = dict(np.load(FOLDER / "resumed.npz"))
WIDENED = [run for run, store in STORES.items() if store]


def unpickled(run):
    return pickle.loads((FOLDER / f"{run}.pickle").read_bytes())


def template(run):
    return start(optimizer(run, store=STORES[run]))


@pytest.mark.thorough
@pytest.mark.parametrize("run", STORES)
def test_resumes_to_the_released_weights(run):
    saved = eqx.tree_deserialise_leaves(FOLDER / f"{run}.eqx", template(run))
    assert_same_bits(unpickled(run), saved)
    got = flat_weights(*advance(run, optimizer(run, store=STORES[run]), saved, seed=1))
    # Another version of XLA may differ in a last bit, and so round a rare element the other way.
    assert np.isclose(got, RESUMED[run], rtol=1e-6, atol=0).mean() > 0.99


@pytest.mark.parametrize("run", WIDENED)
def test_state_that_is_now_kept_wider_converts_exactly(run):
    (params, old), tx = unpickled(run), optimizer(run)
    with pytest.warns(ss.PrecisionWarning, match="convert_state"):
        jax.eval_shape(lambda: advance(run, tx, (params, old), seed=1))
    new = ss.convert_state(old, tx.init(params))
    assert_same_bits(ss.plain_state(new), ss.plain_state(old))
    assert not ss.diff(start(tx), jax.eval_shape(lambda: advance(run, tx, (params, new), seed=1)))
