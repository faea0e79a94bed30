"""The `init` of a stabilized optimizer."""

import functools
from collections.abc import Callable

import jax
import optax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._cast.enforce import made_strong, promote
from .._cast.placement import homes_of, place_beside, sharded_like, vary_beside
from .._cast.rounding import Key, start_noise
from .._codecs.selection import select
from .._codecs.storage import Codec, PrecisionState, StochasticState
from .._codecs.weights import zero_residuals
from .._core.tracing import Failure, try_trace
from .._core.trees import by_ending, by_path
from .._core.types import DType, Leaf, Optimizer, is_concrete
from .._step.packing import pack, unpack
from .cautions import warn_of_half_precision, warn_of_undecided_leaves, warn_of_unseen_dtypes
from .frozen import own_leaves, trainable
from .inner import enclosing, is_enclosed
from .masks import showing
from .options import Options, check_available

Init = Callable[[PyTree], PyTree]


def init_state(tx: Optimizer, options: Options, key: Key | None, params: PyTree) -> optax.OptState:
    check_available(options.state_dtype)
    floats, init = trainable(params), wide_init(tx, options.compute_dtype, params)
    if options.narrow_dtype is None:
        state = init(floats)
    else:
        state = _narrow_state(init, floats, options.narrow_dtype, options)
    if not is_enclosed():
        warn_of_half_precision(tx, options, params, state)
        warn_of_unseen_dtypes(tx, options.compute_dtype, params)

    if options.wrapper is not None:
        noise, dtype = start_noise(0 if key is None else key), options.residual_dtype
        if options.wrapper is StochasticState:
            state = StochasticState(state, noise)
        else:
            residuals = (
                None if dtype is None else vary_beside(zero_residuals(floats, dtype), floats)
            )
            state = PrecisionState(state, noise, residuals)
    return place_beside(state, params)


def wide_init(tx: Optimizer, dtype: DType | None, params: PyTree) -> Init:
    """The inner `init`, from trainable leaves to strong state in at least `dtype`."""

    def init(floats: PyTree) -> PyTree:
        wide = floats if dtype is None else promote(floats, dtype)
        unaltered = wide is params
        with enclosing(dtype):
            state = made_strong(
                (tx.init if unaltered else showing(own_leaves(params), tx.init))(wide)
            )
        return vary_beside(state if dtype is None else promote(state, dtype), floats)

    return init


def _narrow_state(init: Init, floats: PyTree, dtype: DType, options: Options) -> PyTree:
    traced = try_trace(init, floats)
    if isinstance(traced, Failure):  # it needs the weights' values, or has an error to raise
        wide = init(floats)
        state, make = (by_path(wide), jax.tree.structure(wide)), lambda _: wide
    else:
        state, make = (traced.leaves, traced.treedef), init
    selection = select(init, floats, traced, state, dtype, options.keep_wide)
    warn_of_undecided_leaves(selection)
    encode = functools.partial(_encoded, selection.codecs, by_path(floats))

    compiles = not isinstance(traced, Failure) and len(homes_of(floats)) < 2
    if not compiles or not any(map(is_concrete, jax.tree.leaves(floats))):
        return encode(make(floats))
    # One compiled program, so that the float32 state never exists.
    program = jax.jit(lambda floats: pack(encode(init(floats))), keep_unused=True)
    return unpack(program(floats))


def _encoded(codecs: dict[KeyPath, Codec], params: dict[KeyPath, Leaf], state: PyTree) -> PyTree:
    def store(keys: KeyPath, leaf: Leaf) -> Leaf:
        stored = codecs[keys].encode(leaf, None) if keys in codecs else leaf
        param: Leaf = by_ending(keys, params)
        if not is_concrete(param) or param.shape != getattr(leaf, "shape", None):
            return stored
        return jax.tree.map(lambda part: sharded_like(part, param), stored)

    return jax.tree.map_with_path(store, state)
