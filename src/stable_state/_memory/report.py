"""The result of `memory`, and how it is shown as text and as HTML."""

import dataclasses

import jax

from .._messages.formatting import html_table


@dataclasses.dataclass(frozen=True, repr=False)
class Memory:
    """What the compiler plans for one device, in bytes. It prints as a table.

    Attributes:
        peak: The most that the step holds at once: its arguments, its temporaries, and the outputs
            that do not replace a donated argument.
        arguments: All the arguments.
        temporary: Gradients, activations and other intermediate values.
        parts: The size of each argument. An optimizer's state is listed field by field.
        not_donated: The large arguments that an output could replace, if they were donated.
        capacity: The memory of the device, if it is known.
        compiled: The compiled step, for a closer look. One for absent GPUs cannot be run.
    """

    peak: int
    arguments: int
    temporary: int
    parts: dict[str, int] = dataclasses.field(hash=False)
    not_donated: tuple[str, ...]
    capacity: int | None
    compiled: jax.stages.Compiled = dataclasses.field(compare=False)

    @property
    def fits(self) -> bool | None:
        """Whether the peak is within the device's memory, or `None` if that is not known."""
        return None if self.capacity is None else self.peak <= self.capacity

    def __repr__(self) -> str:
        rows = self._rows()
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{name:{width}}   {size:>10}   {share:>4}" for name, size, share in rows]
        return "\n".join([*lines, "", *self._notes()]).rstrip()

    def _repr_html_(self) -> str:
        caption = " ".join(self._notes()) or "memory on one device"
        return html_table(caption, ("part", "size", "share"), self._rows())

    def _rows(self) -> list[tuple[str, str, str]]:
        outputs = self.peak - self.arguments - self.temporary
        totals = [("temporaries", self.temporary), ("new outputs", outputs), ("peak", self.peak)]
        sizes = [*self.parts.items(), *totals]
        return [(name, _spell(size), f"{size / (self.peak or 1):.0%}") for name, size in sizes]

    def _notes(self) -> list[str]:
        notes = []
        if self.capacity is not None:
            verdict = "It fits" if self.fits else "It does not fit"
            notes.append(f"{verdict} in {_spell(self.capacity)}.")
        notes += [
            f"The argument {name} is not donated, so its new value takes as much memory again. "
            "Name it in jit's donate_argnums."
            for name in self.not_donated
        ]
        return notes


def _spell(size: int) -> str:
    for unit, factor in ("GB", 10**9), ("MB", 10**6), ("kB", 10**3):
        if size >= factor:
            return f"{size / factor:,.2f} {unit}"
    return f"{size} B"
