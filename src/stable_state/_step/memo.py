"""Memory attached to a function, which does not keep that function alive."""

import weakref
from typing import Any

_memos: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def memo_of(owner: Any) -> dict[Any, Any] | None:
    """A dict that lives as long as `owner`; `None` if it is unhashable or has no weakref."""
    try:
        memo = _memos.get(owner)
        return _memos.setdefault(owner, {}) if memo is None else memo
    except TypeError:
        return None
