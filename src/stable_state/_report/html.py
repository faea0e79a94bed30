"""Tables for notebooks."""

import html
from collections.abc import Iterable, Sequence


def table(caption: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Every string is escaped here, so a dict key or a source line stays text."""

    def row(tag: str, cells: Sequence[str]) -> str:
        style = "text-align:left;vertical-align:top;white-space:pre-wrap"
        return "".join(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell in cells)

    body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in rows)
    return (
        f"<table><caption>{html.escape(caption)}</caption>"
        f"<thead><tr>{row('th', header)}</tr></thead><tbody>{body}</tbody></table>"
    )
