"""Each recorded run, with the optimizer that continues it today and the values that it holds."""

import functools
import pickle
from typing import NamedTuple

import jax
import numpy as np
import optax
from catalogue import OPTIMIZERS
from released import runs_1, runs_2, runs_3, runs_4, runs_5, runs_6
from released.runs_3 import flattened

import stable_state as ss

FOLDERS = {
    n: runs.FOLDER for n, runs in enumerate([runs_1, runs_2, runs_3, runs_4, runs_5, runs_6], 1)
}


def unpickle(path):
    """Loads a recorded pickle, and leaves this process's bfloat16 dtype as it was.

    NumPy writes a pickled dtype's flags into the one bfloat16 dtype of the process. The records
    have the flags of a recent `ml_dtypes`, and on an old one JAX then no longer knows the dtype.
    """
    own_dtype = pickle.dumps(np.dtype(jax.numpy.bfloat16))
    loaded = pickle.loads(path.read_bytes())
    pickle.loads(own_dtype)
    return loaded


class Case(NamedTuple):
    format: int
    name: str
    bare: optax.GradientTransformation
    options: dict

    @property
    def tx(self):
        return ss.stabilize(self.bare, **self.options)

    def unpickled(self):
        """The weights and the state."""
        if self.format == 1:
            return unpickle(runs_1.FOLDER / "runs.pickle")[self.name]
        return unpickle(FOLDERS[self.format] / f"{self.name}.pickle")

    def recorded(self, what):
        """The decoded state or the master weights, as the release itself read them."""
        if self.format > 1:
            return _values(self.format)[f"{self.name} {what}"]
        params, state = self.unpickled()
        return flattened(params if what == "weights" else getattr(state, "inner", state))


@functools.cache
def _values(format):
    return dict(np.load(FOLDERS[format] / "values.npz"))


def _without_int8(options):
    is_int8 = options["state_dtype"] == runs_2.int8
    return options | {"state_dtype": "8bit"} if is_int8 else options


CASES = [
    Case(1, f"{name}-{setting}", bare, options)
    for name, bare in runs_1.OPTIMIZERS.items()
    for setting, options in runs_1.SETTINGS.items()
]
for run in runs_2.STORES:
    name, setting = run.split("-")
    CASES.append(Case(2, run, OPTIMIZERS[name](0.01), _without_int8(runs_2.SETTINGS[setting])))
for format, runs in (3, runs_3), (4, runs_4), (5, runs_5), (6, runs_6):
    CASES += [Case(format, name, run.bare, run.options) for name, run in runs.RUNS.items()]
IDS = [f"{case.format}-{case.name}" for case in CASES]


def assert_opens_whole(case, saved):
    """Converts the state to today's layout, and to one that is wide enough to hold it exactly."""
    params, _ = case.unpickled()
    like = jax.eval_shape(case.tx.init, params)
    state = ss.convert_state(saved, like)
    assert not ss.diff(like, state)
    np.testing.assert_array_equal(
        flattened(ss.master_weights(params, state)), case.recorded("weights")
    )
    if case.format == 2 and "int8" in case.name:  # Its values are rounded onto another grid.
        np.testing.assert_allclose(
            flattened(ss.plain_state(state)), case.recorded("state"), rtol=0.5
        )
        state = ss.convert_state(saved, ss.stabilize(case.bare).init(params))
    np.testing.assert_array_equal(flattened(ss.plain_state(state)), case.recorded("state"))
