"""One call to the inner optimizer's `update`."""

import contextlib
import dataclasses
import functools

import jax
from jaxtyping import PyTree

from ..._core.casting.enforce import floats_like, promote, same_form
from ..._core.messages.errors import Replay
from ..._core.pytrees.types import DType, Optimizer, dtype_of, float_bits, is_python_scalar
from ..._core.user_steps.calling import copy_containers, split_pair
from ..inspection.extra_args import adapt_extra_args, is_function
from .non_floats import NonFloats, showing_model

Result = tuple[PyTree, PyTree]  # the updates, and the new state


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """The inner optimizer, with all the arguments of its `update`.

    Attributes:
        non_floats: The leaves that are hidden from the optimizer. It also has the gradients and
            the parameters as they were before any promotion.
        dtype: The floats have been promoted to at least this dtype, if it is set.
    """

    tx: Optimizer
    grads: PyTree
    state: PyTree
    params: PyTree
    args: tuple[object, ...]
    extra: dict[str, PyTree]
    non_floats: NonFloats
    dtype: DType | None = None

    def __call__(self) -> Result:
        extra = self._adapted_extra() if self.extra else {}
        state = self.non_floats.with_masked_slots(copy_containers(self.state))
        model = self.non_floats.model
        with showing_model(self.tx, model) if self._is_altered else contextlib.nullcontext():
            output = self.tx.update(self.grads, state, self.params, *self.args, **extra)
        requirement = "the optimizer's update must return a pair (updates, state)"
        updates, state, _ = split_pair(output, requirement)
        return updates, self.non_floats.without_masked_slots(state)

    @functools.cached_property
    def leaves(self) -> list[object]:
        return jax.tree.leaves((self.grads, self.state, self.params, self.args, self.extra))

    @functools.cached_property
    def float_dtypes(self) -> set[DType]:
        dtypes = {dtype_of(leaf) for leaf in self.leaves if not is_python_scalar(leaf)}
        return {dtype for dtype in dtypes if dtype is not None and float_bits(dtype)}

    def promoted(self, dtype: DType) -> "Call":
        grads, state, params = (promote(t, dtype) for t in (self.grads, self.state, self.params))
        return dataclasses.replace(self, grads=grads, state=state, params=params, dtype=dtype)

    def replay(self) -> Replay:
        """Describes the call so that it can be traced again, to find the line that drifts."""

        def step(state: PyTree, grads: PyTree, params: PyTree) -> PyTree:
            return dataclasses.replace(self, state=state, grads=grads, params=params)()[1]

        return Replay(step, (self.state, self.grads, self.params), ("state", "grads", "params"))

    @property
    def _is_altered(self) -> bool:
        """Whether the optimizer sees other leaves than the user passed."""
        given = self.non_floats
        return (
            given.hides_leaves or self.grads is not given.grads or self.params is not given.params
        )

    def _adapted_extra(self) -> dict[str, PyTree]:
        given = self.non_floats

        def restore(params: PyTree) -> PyTree:
            if given.params is None or not same_form(params, given.params):
                return params
            return given.whole(floats_like(params, given.params))

        extra = {
            name: value if is_function(name, value) else given.as_gradients(value)
            for name, value in self.extra.items()
        }
        # With floats of several widths, a line search promotes the parameters by itself.
        is_mixed = len({float_bits(dtype) for dtype in self.float_dtypes}) > 1
        return adapt_extra_args(
            extra,
            self.grads,
            promote=None if self.dtype is None else functools.partial(promote, dtype=self.dtype),
            restore=restore if self._is_altered or is_mixed else None,
        )
