"""What we learn about the user's optimizer by tracing it on abstract values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.tree_util import KeyPath, keystr
from jaxtyping import Array, PyTree

from ..._core.pytrees.paths import Names, containers, names_of
from ..._core.pytrees.types import Leaf, Optimizer, is_inexact
from ..._core.tracing.graph import Graph
from ..._core.tracing.trace import Failure, Trace, try_trace
from ..formats.fields import Place, is_misled_by_noise, with_places
from ..formats.storage import is_in_nested_wrapper
from ..inspection.closures import Parts
from ..inspection.parameters import default_grads
from .models import Model
from .promotion import Promotion, showing_own_dtypes
from .selection import Preferences, Selection, select, weight_copies


class Dependencies(NamedTuple):
    """What one update is computed from."""

    is_zero: bool
    uses_grads: bool
    uses_params: bool
    uses_weight_copies: bool


class Probe:
    """The optimizer on one set of parameters, in their own dtypes or promoted.

    An optimizer may keep what its `init` is given. So all traces come before the real call.
    """

    def __init__(self, tx: Optimizer, parts: Parts, params: PyTree, model: Model) -> None:
        self._tx = tx
        self._parts = parts
        self._model = model
        items, self._treedef = jax.tree.flatten_with_path(params)
        self._leaves = [leaf for _, leaf in items]
        self._floats = [_typed_as(x, model.get(names_of(k))) for k, x in items if is_inexact(x)]
        # These are keyed by the promotion's frozen weights, or `None` if there is no promotion.
        self._inits: dict[object, Trace | Failure] = {}
        self._sources: dict[object, dict[KeyPath, Dependencies] | None] = {}

    def frozen_weights(self, promotion: Promotion) -> frozenset[Names]:
        """Returns the weights whose update is zero whatever the gradient and the step."""
        sources = self._any_sources(promotion) or {}
        return frozenset(names_of(keys) for keys, source in sources.items() if source.is_zero)

    def is_known_to_be_misled_by_noise(self, promotion: Promotion) -> bool:
        return any(is_misled_by_noise(place) for place, _ in self._state(promotion))

    def uses_weight_copies(self, promotion: Promotion) -> bool:
        """Whether the updates depend on a copy of the weights, which would not have their noise."""
        init = self._init(None)
        if isinstance(init, Failure):
            return False
        sources = self._any_sources(promotion._replace(frozen=frozenset()))
        if sources is None:
            return bool(_array_copies(init))
        return any(source.uses_weight_copies for source in sources.values())

    def selection(self, promotion: Promotion, preferences: Preferences) -> Selection:
        def init(floats: list[Leaf]) -> PyTree:
            return self._call_init(floats, promotion)

        state = self._state(promotion)
        traced = self._init(promotion)
        return select(init, self._floats, traced, state, preferences, self._parts.stages)

    def changed_by_promotion(self, promotion: Promotion) -> list[str]:
        """Names what the optimizer does differently on promoted floats, though masks see none."""
        if not self._parts.has_foreign_code:
            return []
        own = self._init(None)
        promoted = self._init(promotion)
        if isinstance(own, Failure) or isinstance(promoted, Failure):
            return []
        if any(is_in_nested_wrapper(place) for place in _places(own)):
            return []  # A nested `stabilize` does treat dtypes differently, and we take its place.
        if own.leaves.keys() != promoted.leaves.keys():
            differing = own.leaves.keys() ^ promoted.leaves.keys()
            return sorted("state" + keystr(keys) for keys in differing)
        before = self._sources_of_updates(None)
        if before is None:
            return []
        after = self._sources_of_updates(promotion)
        if after is None:
            return ["the structure that its update expects"]
        return ["updates" + keystr(k) for k, source in after.items() if source != before.get(k)]

    def _state(self, promotion: Promotion) -> list[tuple[Place, Leaf]]:
        traced = self._init(promotion)
        if not isinstance(traced, Failure):
            return list(zip(_places(traced), traced.leaves.values(), strict=True))
        with jax.ensure_compile_time_eval():  # It needs values, which `update` may not have.
            floats = [jnp.ones(x.shape, x.dtype) if _lacks_values(x) else x for x in self._floats]
            return with_places(self._call_init(floats, promotion))

    def _any_sources(self, promotion: Promotion) -> dict[KeyPath, Dependencies] | None:
        """Some optimizers refuse half precision, so they are traced on promoted floats."""
        return self._sources_of_updates(None) or self._sources_of_updates(promotion)

    def _sources_of_updates(
        self, promotion: Promotion | None
    ) -> dict[KeyPath, Dependencies] | None:
        key = promotion and promotion.frozen
        if key not in self._sources:
            self._sources[key] = self._find_sources(promotion)
        return self._sources[key]

    def _find_sources(self, promotion: Promotion | None) -> dict[KeyPath, Dependencies] | None:
        init = self._init(promotion)
        if isinstance(init, Failure):
            return None
        step = self._trace_update(init, promotion, with_loss=False)
        if isinstance(step, Failure):
            step = self._trace_update(init, promotion, with_loss=True)
        if isinstance(step, Failure):
            return None

        graph = Graph(step.jaxpr)
        inputs = list(zip(step.input_paths, graph.inputs, strict=True))
        grads, params = ([node for keys, node in inputs if keys[0].idx == i] for i in (0, 1))
        copied = _array_copies(init)
        is_copy = [keys in copied for keys in init.leaves]
        copies = [node for keys, node in inputs if keys[0].idx == 2 and is_copy[keys[1].idx]]
        graph.mark([grads, params, copies])
        return {
            keys: Dependencies(node.is_zero, *(bool(node.marks & bit) for bit in (1, 2, 4)))
            for keys, node in zip(step.output_paths, graph.outputs, strict=True)
        }

    def _trace_update(
        self, init: Trace, promotion: Promotion | None, with_loss: bool
    ) -> Trace | Failure:
        def loss(params: PyTree) -> Array:
            squares = [jnp.sum(abs(x) ** 2) for x in jax.tree.leaves(default_grads(params))]
            return jnp.stack([square.astype(jnp.float32) for square in squares]).sum()

        def updates(slopes: list[Leaf], floats: list[Leaf], state: list[Leaf]) -> PyTree:
            grads = default_grads(self._params(slopes, promotion))
            params = self._params(floats, promotion)
            extra = {"value": loss(params), "grad": grads, "value_fn": loss} if with_loss else {}
            with showing_own_dtypes(self._parts, self._model):
                return self._tx.update(grads, init.treedef.unflatten(state), params, **extra)[0]

        return try_trace(updates, self._floats, self._floats, list(init.leaves.values()))

    def _init(self, promotion: Promotion | None) -> Trace | Failure:
        key = promotion and promotion.frozen
        if key not in self._inits:
            self._inits[key] = try_trace(lambda x: self._call_init(x, promotion), self._floats)
        return self._inits[key]

    def _call_init(self, floats: list[Leaf], promotion: Promotion | None) -> PyTree:
        with showing_own_dtypes(self._parts, self._model):
            return self._tx.init(self._params(floats, promotion))

    def _params(self, floats: list[Leaf], promotion: Promotion | None) -> PyTree:
        """Returns the parameters, with these values in place of their floats."""
        values = iter(floats)
        params = self._treedef.unflatten(
            [next(values) if is_inexact(x) else x for x in self._leaves]
        )
        return params if promotion is None else promotion(params)


def _typed_as(leaf: Leaf, like: jax.ShapeDtypeStruct | None) -> Leaf:
    """A shard or a gradient may stand in for a parameter, and then only the model's type counts."""
    return leaf if like is None or (like.shape, like.dtype) == (leaf.shape, leaf.dtype) else like


def _lacks_values(leaf: Leaf) -> bool:
    return isinstance(leaf, Tracer | jax.ShapeDtypeStruct)


def _places(init: Trace) -> list[Place]:
    pairs = zip(init.leaves, containers(init.treedef), strict=True)
    return [Place(keys, classes) for keys, classes in pairs]


def _array_copies(init: Trace) -> set[KeyPath]:
    return {keys for keys in weight_copies(init) if init.leaves[keys].shape}
