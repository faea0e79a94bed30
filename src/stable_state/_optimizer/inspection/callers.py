"""Finding optax's wrappers around the current call.

optax does not tell a transformation what surrounds it, so this reads the call stack.
"""

import inspect
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType


def optax_callers(inside: CodeType | None = None) -> Iterator[tuple[str, FrameType]]:
    """Yields each of optax's frames, innermost first, with the name of its outermost function.

    It stops at a frame that runs the code `inside`.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is inside:
            return
        if str(frame.f_globals.get("__name__")).startswith("optax."):
            yield frame.f_code.co_qualname.partition(".")[0], frame
