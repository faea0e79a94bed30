"""What we learn about the user's optimizer by tracing it, and remember while it lives.

An optimizer may note a size or keep its parameters in `init`. So every trace comes before the real
call to `init`, its result is remembered, and `update` traces `init` only if `init` has never been
called. The traces that remain are these, each made once for a given type of parameters:

- with narrow storage, on the parameters and on resized ones, to find the elementwise leaves;
- with parameters narrower than the default float, on promoted ones, to find which dtypes the
  optimizer pins, such as a `mu_dtype`;
- if such parameters are promoted for an optimizer that is not all optax's, `init` and `update`
  with and without promotion, to find masks that are out of reach.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

import jax
from jax.tree_util import KeyPath, keystr
from jaxtyping import PyTree

from .._cast.enforce import is_narrower, promote
from .._codecs.fields import Place, with_places
from .._codecs.selection import Init, Selection, select
from .._core.graph import Graph
from .._core.tracing import Failure, Trace, abstract, try_trace
from .._core.trees import containers
from .._core.types import DType, Leaf, Optimizer, aval_of, default_float, dtype_of
from .frozen import default_grads, own_leaves, trainable
from .masks import Masks
from .nesting import enclosing
from .options import Options, Weights

T = TypeVar("T")


@dataclasses.dataclass
class Known:
    """What is known about one optimizer. It holds no array, and does not keep the optimizer alive.

    Attributes:
        masks: Where its mask functions are.
        wide_dtypes: The dtype of each leaf of its state on parameters of the default float type.
            The key is that type and the number of leaves.
        is_wrapped: Whether its own state is one of our wrappers. It is `None` until `init` is
            called.
        results: Other results, by whatever they depend on.
    """

    masks: Masks
    wide_dtypes: dict[tuple[DType, int], list[DType | None]] = dataclasses.field(
        default_factory=dict
    )
    is_wrapped: bool | None = None
    results: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def note_wide_state(self, leaves: Collection[Leaf]) -> None:
        self.wide_dtypes[default_float(), len(leaves)] = list(map(dtype_of, leaves))

    def wide_dtypes_of(self, state: PyTree) -> list[DType | None] | None:
        return self.wide_dtypes.get((default_float(), len(jax.tree.leaves(state))))


# An optimizer is identified by its functions, since a tuple can have no weak reference. Their ids
# are used because an optimizer object need not be hashable.
_known: dict[tuple[int, ...], tuple[Known, list[weakref.ref[Any]]]] = {}


def known_about(tx: Optimizer) -> Known:
    owners: list[object] = [getattr(method, "__self__", method) for method in (tx.init, tx.update)]
    if not all(type(owner).__weakrefoffset__ for owner in owners):
        return Known(Masks.of(tx))
    key, forget = tuple(map(id, owners)), _known.pop
    if key not in _known:
        references = [weakref.ref(owner, lambda _: forget(key, None)) for owner in owners]
        _known[key] = Known(Masks.of(tx)), references
    return _known[key][0]


class InnerInit:
    """The inner optimizer's `init` for one set of parameters: the real call, and the traces."""

    def __init__(self, tx: Optimizer, params: PyTree) -> None:
        self.known = known_about(tx)
        self.floats = trainable(params)
        self._tx, self._params = tx, params
        self._traces: dict[str, Trace | Failure] = {}

    def call(
        self, floats: PyTree, dtype: DType | None, protected_inside: dict[KeyPath, Weights]
    ) -> PyTree:
        """Calls `init` on `floats`, promoted to at least `dtype`."""
        wide = floats if dtype is None else promote(floats, dtype)
        altered = wide is not self._params
        with (
            enclosing(None if dtype is None else self._params, False, protected_inside),
            self._showing_own_leaves() if altered else contextlib.nullcontext(),
        ):
            return self._tx.init(wide)

    def trace(self, dtype: DType) -> Trace | Failure:
        if dtype.name not in self._traces:
            self._traces[dtype.name] = try_trace(self._probe(dtype), self.floats)
        return self._traces[dtype.name]

    def is_promoted_by(self, dtype: DType) -> bool:
        return any(is_narrower(dtype_of(leaf), dtype) for leaf in jax.tree.leaves(self.floats))

    def learn_wide_dtypes(self) -> None:
        def learn() -> None:
            traced = self.trace(default_float())
            if isinstance(traced, Trace):
                self.known.note_wide_state(traced.leaves.values())

        self._once("wide dtypes", learn)

    def selection(self, options: Options) -> Selection | None:
        """Returns the formats of the state's leaves, or `None` if `init` cannot be traced."""
        dtype = options.compute_dtype
        assert dtype is not None

        def choose() -> Selection | None:
            traced = self.trace(dtype)
            if isinstance(traced, Failure):
                return None
            places = map(Place, traced.leaves, containers(traced.treedef))
            state = list(zip(places, promote(list(traced.leaves.values()), dtype), strict=True))
            return select(self._probe(dtype), self.floats, traced, state, options.preferences)

        return self._once(("selection", dtype.name, options.preferences), choose)

    def selection_from(self, state: PyTree, options: Options) -> Selection:
        """Chooses formats from the real state alone, for an `init` that cannot be traced."""
        dtype = options.compute_dtype
        assert dtype is not None
        failure = self._traces.get(dtype.name, Failure(TypeError()))
        places = with_places(state)
        return select(self._probe(dtype), self.floats, failure, places, options.preferences)

    def changed_by_promotion(self, dtype: DType | None) -> list[str]:
        """Names what the optimizer does differently on promoted floats, in spite of `masks`."""
        if dtype is None or not self.known.masks.has_foreign_code or not self.is_promoted_by(dtype):
            return []
        return self._once(("promotion", dtype.name), lambda: self._compare_with_promoted(dtype))

    def _compare_with_promoted(self, dtype: DType) -> list[str]:
        with enclosing(self._params, True, {}):
            own = try_trace(lambda floats: self.call(floats, None, {}), self.floats)
        promoted = self.trace(dtype)
        if isinstance(own, Failure) or isinstance(promoted, Failure):
            return []
        if own.leaves.keys() != promoted.leaves.keys():
            paths = own.leaves | promoted.leaves
            differing = (k for k in paths if k not in own.leaves or k not in promoted.leaves)
            return ["state" + keystr(keys) for keys in differing]
        own_inputs = self._inputs_of_updates(own, self.floats)
        if own_inputs is None:  # `update` may need extra arguments, which we do not have.
            return []
        inputs = self._inputs_of_updates(promoted, promote(self._abstract_floats(), dtype))
        if inputs is None:
            return ["the structure that its update expects"]
        return ["updates" + keystr(k) for k in inputs if inputs[k] != own_inputs.get(k, inputs[k])]

    def _inputs_of_updates(self, init: Trace, floats: PyTree) -> dict[KeyPath, int] | None:
        """Returns two bits for each update: whether it depends on gradients, and on parameters."""

        def updates(grads: PyTree, params: PyTree, state: list[Leaf]) -> PyTree:
            return self._tx.update(grads, init.treedef.unflatten(state), params)[0]

        with enclosing(self._params, True, {}), self._showing_own_leaves():
            step = try_trace(updates, default_grads(floats), floats, list(init.leaves.values()))
        if isinstance(step, Failure):
            return None
        graph = Graph(step.jaxpr)
        inputs = list(zip(step.input_paths, graph.inputs, strict=True))
        graph.mark([[node for keys, node in inputs if keys[0].idx == i] for i in (0, 1)])
        return {keys: n.marks for keys, n in zip(step.output_paths, graph.outputs, strict=True)}

    def _abstract_floats(self) -> PyTree:
        return jax.tree.map(abstract, self.floats)

    def _probe(self, dtype: DType) -> Init:
        return lambda floats: self.call(floats, dtype, {})

    def _showing_own_leaves(self) -> contextlib.AbstractContextManager[None]:
        return self.known.masks.shown(lambda: own_leaves(self._params))

    def _once(self, question: Hashable, answer: Callable[[], T]) -> T:
        leaves, treedef = jax.tree.flatten(self._params)
        key = question, treedef, tuple(map(aval_of, leaves)), default_float()
        if key not in self.known.results:
            self.known.results[key] = answer()
        return self.known.results[key]
