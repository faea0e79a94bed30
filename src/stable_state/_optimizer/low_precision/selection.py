"""Choosing the format of each leaf of a state.

The user's `store` comes first. Otherwise a leaf is narrowed only if `fields` allows it, it is
elementwise, and it is not a copy of the weights. To learn the last two, `init` is traced.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr
from jax.typing import DTypeLike
from jaxtyping import PyTree

from ..._core.messages.formatting import join_truncated
from ..._core.pytrees.paths import key_name
from ..._core.pytrees.types import Kind, Leaf, dtype_of, kind_of, type_of
from ..._core.tracing.graph import Graph
from ..._core.tracing.trace import Failure, Trace, attempt, try_trace
from ..formats.fields import FORMATS, Format, Place, widest
from ..formats.storage import is_in_nested_wrapper

Shape = tuple[int, ...]
Store = tuple[tuple[Hashable, Format], ...] | Callable[[KeyPath, Leaf], DTypeLike | None]
Init = Callable[[PyTree], PyTree]


class Preferences(NamedTuple):
    """The format that `state_dtype` names, and the `store` option."""

    default: Format
    store: Store

    def format_of(self, keys: KeyPath, leaf: Leaf) -> Format | None:
        """Returns the format that `store` gives a leaf. If several names match, the widest wins."""
        if callable(self.store):
            dtype = self.store(keys, leaf)
            subject = f"store's result for state{keystr(keys)}"
            return None if dtype is None else parse_format(dtype, subject)
        names = {key_name(key) for key in keys}
        formats: list[Format] = [format for name, format in self.store if name in names]
        return widest(*formats) if formats else None

    def check_names(self, paths: Collection[KeyPath]) -> None:
        """Raises if `store` has a name that is on none of these paths."""
        present = dict.fromkeys(key_name(key) for keys in paths for key in keys)
        entries = () if callable(self.store) else self.store
        unknown = [repr(name) for name, _ in entries if name not in present]
        if not unknown:
            return
        known = join_truncated([repr(name) for name in present if name is not None], 20)
        examples = join_truncated(["state" + keystr(keys) for keys in paths], 3)
        names = f"The names are {known}, as in {examples}" if known else "This state has no names"
        raise ValueError(
            f"store names {', '.join(unknown)}, which is on the path of no state leaf. {names}"
        )


def parse_format(dtype: DTypeLike, subject: str) -> Format:
    name = attempt(
        lambda: dtype if isinstance(dtype, str) and dtype == "8bit" else jnp.dtype(dtype).name
    )
    if name not in FORMATS[:-1]:
        raise ValueError(f'{subject} must be "8bit", jnp.bfloat16 or jnp.float32, not {dtype!r}')
    return cast(Format, name)


@dataclasses.dataclass
class Selection:
    """The formats by path, and the leaves that are wider than the user may expect.

    Attributes:
        formats: The leaves that the user or the library chose a format for.
        complex_leaves: These would have been narrowed if they were real.
        undecided: These stay wide only because `init` could not be traced on other shapes.
        obstacle: What `init` did on other shapes, as a phrase for the warning.
    """

    formats: dict[KeyPath, Format] = dataclasses.field(default_factory=dict)
    complex_leaves: list[KeyPath] = dataclasses.field(default_factory=list)
    undecided: list[KeyPath] = dataclasses.field(default_factory=list)
    obstacle: str = "gave another state"


def select(
    init: Init,
    params: PyTree,
    traced: Trace | Failure,
    state: list[tuple[Place, Leaf]],
    preferences: Preferences,
    stages: Collection[str],
) -> Selection:
    """Chooses the formats for `state`, which is `init(params)`.

    `traced` is that call's trace, and `stages` has the names of optax's transformations in it.
    """
    selection = Selection()
    shapes = [type_of(param).shape for param in jax.tree.leaves(params)]
    if not shapes:  # `optax.tree_utils.tree_map_params` calls `init` on an empty placeholder.
        return selection
    preferences.check_names([place.keys for place, _ in state])
    narrows = preferences.default != "wide"
    resized = (
        _trace_on_other_shapes(init, params) if narrows and isinstance(traced, Trace) else traced
    )
    if isinstance(resized, Failure):
        selection.obstacle = f"raised {type(resized.error).__name__}"
    is_elementwise = _elementwise_test(shapes, resized)
    copies = weight_copies(traced) if isinstance(traced, Trace) else set()

    for place, leaf in state:
        keys = place.keys
        kind = kind_of(dtype_of(leaf))
        if kind < Kind.FLOAT or not leaf.shape or is_in_nested_wrapper(place):
            continue
        format = preferences.format_of(keys, leaf)
        if format is None:
            format = widest(preferences.default, place.narrowest)
            # LARS keeps SGD's momentum, but its normalized steps do not damp the rounding noise.
            if "scale_by_trust_ratio" in stages and ("TraceState", "trace") in place.optax_fields:
                format = widest(format, "bfloat16")
            if format == "wide" or keys in copies:
                continue
            elementwise = is_elementwise(place, leaf.shape)
            if elementwise is None:
                selection.undecided.append(keys)
            if not elementwise:
                continue
        if kind == Kind.FLOAT:
            selection.formats[keys] = format
        elif format not in ("float32", "wide"):
            selection.complex_leaves.append(keys)
    return selection


def _elementwise_test(
    shapes: list[Shape], resized: Trace | Failure
) -> Callable[[Place, Shape], bool | None]:
    """Returns a test of whether a leaf has one number per weight. It gives `None` if unsure.

    A leaf is elementwise if its shape changes just as some parameter's does.
    """
    leaves = {} if isinstance(resized, Failure) else resized.leaves
    params = () if isinstance(resized, Failure) else jax.tree.leaves(resized.arguments)
    changes = {(shape, param.shape) for shape, param in zip(shapes, params, strict=False)}

    def is_elementwise(place: Place, shape: Shape) -> bool | None:
        known = bool(place.optax_fields)
        if place.keys not in leaves:
            return True if known and shape in shapes else None
        new_shape = leaves[place.keys].shape
        flattened_or_reshaped = new_shape != shape and (len(shape) == 1 or place.may_be_reshaped)
        return (shape, new_shape) in changes or (known and flattened_or_reshaped)

    return is_elementwise


def weight_copies(traced: Trace) -> set[KeyPath]:
    """Returns the leaves whose initial value is computed from the parameters' values."""
    graph = Graph(traced.jaxpr)
    graph.mark([graph.inputs])
    outputs = zip(traced.output_paths, graph.outputs, strict=True)
    return {keys for keys, node in outputs if node.marks}


def _trace_on_other_shapes(init: Init, params: PyTree) -> Trace | Failure:
    """Traces `init` with a new size for each axis, so that `(n, n)` differs from `(n, m)`.

    The sizes first grow as little as they can, to stay on their side of thresholds such as
    Adafactor's. If that fails, `init` may need them to be divisible, so they are multiplied.
    """
    leaves, treedef = jax.tree.flatten(params)

    def resized(grow: Callable[[int, int], int]) -> Trace | Failure:
        sizes: dict[tuple[int, int, int], int] = {}

        def resize(leaf: Leaf) -> jax.ShapeDtypeStruct:
            own = type_of(leaf)
            axes = [(size, axis, len(own.shape)) for axis, size in enumerate(own.shape)]
            for axis in axes:
                if axis not in sizes:
                    larger = (grow(axis[0], step) for step in itertools.count(1))
                    sizes[axis] = next(n for n in larger if n not in sizes.values())
            return jax.ShapeDtypeStruct([sizes[axis] for axis in axes], own.dtype)

        return try_trace(lambda *flat: init(treedef.unflatten(flat)), *[resize(x) for x in leaves])

    traced = resized(lambda size, step: size + step)
    if isinstance(traced, Failure):
        return resized(lambda size, step: (size or 1) * (step + 1))
    return traced
