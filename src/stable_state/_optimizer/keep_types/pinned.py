"""Finding the leaves whose dtype an optimizer pins, such as with `mu_dtype`.

They are those that stay narrow when `init` is given parameters of the default float type.
"""

from collections.abc import Hashable

from jaxtyping import PyTree

from ..._core.casting.enforce import promote
from ..._core.pytrees.paths import Names, by_names, names_of
from ..._core.pytrees.types import DType, Optimizer, default_float, dtype_of, kind_of, type_of
from ..._core.tracing.trace import Failure, try_trace
from ..inspection.cache import PerOptimizer
from ..inspection.closures import parts_of
from ..inspection.parameters import trainable
from .non_floats import showing_model

Dtypes = dict[Names, DType | None]

_known = PerOptimizer[dict[Hashable, Dtypes]](lambda _: {})


def pinned_dtypes(tx: Optimizer, params: PyTree, state: PyTree) -> Dtypes:
    """Returns the dtypes that `state` would have for parameters of the default float type."""
    known = _known.of(tx)
    key = _key(tx, params, state)
    if key not in known:
        known[key] = traced_dtypes(tx, params)
    return known[key]


def traced_dtypes(tx: Optimizer, params: PyTree) -> Dtypes:
    with showing_model(tx, params):
        traced = try_trace(lambda p: tx.init(promote(p, default_float())), trainable(params))
    leaves = {} if isinstance(traced, Failure) else traced.leaves
    return {names_of(keys): dtype_of(leaf) for keys, leaf in leaves.items()}


def remember(tx: Optimizer, params: PyTree, state: PyTree, dtypes: Dtypes | None) -> None:
    """Saves `update` from tracing `init`. If the parameters are wide, `state` shows the dtypes."""
    own = {names: dtype_of(leaf) for names, leaf in by_names(state).items()}
    _known.of(tx)[_key(tx, params, state)] = own if dtypes is None else dtypes


def _key(tx: Optimizer, params: PyTree, state: PyTree) -> Hashable:
    """The widths of the floats do not count, as they are promoted. Masks show in the state."""
    floats = {names: type_of(leaf) for names, leaf in by_names(trainable(params)).items()}
    types = tuple((names, own.shape, kind_of(own.dtype)) for names, own in floats.items())
    structure = parts_of(tx).visible_structure(params)
    return default_float(), types, tuple(by_names(state)), structure
