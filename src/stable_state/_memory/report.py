"""The result of `memory`, and how it is shown as text and as HTML."""

import dataclasses
import math
from pathlib import PurePath

import jax

from .._messages.formatting import html_table, shorten
from .._messages.sites import Line
from .buffers import Buffers
from .cards import fraction_variable

_LEAST_SHARE = 0.01  # of the peak. Smaller rows are folded into one.
_MOST_BUFFER_ROWS = 8
_HIGHEST_FRACTION = 0.98  # The CUDA context and the kernels need the rest.


@dataclasses.dataclass(frozen=True, repr=False)
class Memory:
    """What the compiler plans for one device, in bytes. It prints as a table.

    Attributes:
        peak: The most that the step holds at once on the device: its arguments, the arrays that it
            closes over, its temporaries, and the outputs that do not replace a donated argument.
        arguments: All the arguments that are on the device.
        constants: The arrays that the step closes over. Each device gets the whole of each.
        temporary: Gradients, activations and other intermediate values.
        host: What the step keeps in host memory, such as offloaded state. It is no part of `peak`.
        parts: The size of each argument on the device. An optimizer's state is listed by field.
        largest: The temporaries that are live at the peak, grouped by type and source line, from
            the largest down to 1% of the peak. Each has `.type`, `.count`, `.size`, `.line` and
            `.called_from`. It is empty if this release of XLA does not report them.
        not_donated: The large arguments that an output could replace, if they were donated.
        capacity: What JAX may allocate on the device, if that is known. On a GPU it is 75% of the
            card, or what `XLA_PYTHON_CLIENT_MEM_FRACTION` says.
        card: The whole memory of the GPU, if the device is one.
        compiled: The compiled step, for a closer look. One for absent GPUs cannot be run.
    """

    peak: int
    arguments: int
    constants: int
    temporary: int
    host: int
    parts: dict[str, int] = dataclasses.field(hash=False)
    largest: tuple[Buffers, ...]
    not_donated: tuple[str, ...]
    capacity: int | None
    card: int | None
    compiled: jax.stages.Compiled = dataclasses.field(compare=False)

    @property
    def fits(self) -> bool | None:
        """Whether the peak is within `capacity`, or `None` if that is not known."""
        return None if self.capacity is None else self.peak <= self.capacity

    def __repr__(self) -> str:
        rows = [row[:4] for row in self._rows()]
        type_width = max((len(name) for name, place, _, _ in rows if place), default=0)
        labels = [f"{name:{type_width}}   {place}" if place else name for name, place, _, _ in rows]
        width = max(len(label) for label in labels)
        lines = [
            f"{label:{width}}   {size:>10}   {share:>4}".rstrip()
            for label, (_, _, size, share) in zip(labels, rows, strict=True)
        ]
        return "\n".join([*lines, "", *self._notes()]).rstrip()

    def _repr_html_(self) -> str:
        caption = " ".join(self._notes()) or "memory on one device"
        return html_table(caption, ("part", "made at", "size", "share", "source"), self._rows())

    def _rows(self) -> list[tuple[str, str, str, str, str]]:
        def row(
            name: str, size: int, place: str = "", source: str = ""
        ) -> tuple[str, str, str, str, str]:
            return name, place, _spell(size), f"{size / (self.peak or 1):.0%}", source

        outputs = self.peak - self.arguments - self.constants - self.temporary
        parts = self.parts | {"arrays closed over": self.constants, "new outputs": outputs}
        large = {name: x for name, x in parts.items() if x and x >= _LEAST_SHARE * self.peak}
        rows = [row(name, size) for name, size in large.items()]
        if rest := sum(parts.values()) - sum(large.values()):
            rows.append(row("smaller arrays", rest))
        rows.append(row("temporaries", self.temporary))
        for each in self.largest:
            place = " from ".join(_place(line) for line in (each.line, each.called_from) if line)
            source = shorten(each.line.text, 160) if each.line else ""
            rows.append(row(f"  {each.count} x {each.type}", each.size, place, source))
        if self.largest and (others := self.temporary - sum(each.size for each in self.largest)):
            rows.append(row("  others", others))
        rows.append(row("peak", self.peak))
        return [*rows, ("host memory", "", _spell(self.host), "", "")] if self.host else rows

    def _notes(self) -> list[str]:
        donations = [
            f"The argument {name} is not donated, so its new value takes as much memory again. "
            "Name it in jit's donate_argnums."
            for name in self.not_donated
        ]
        return donations if self.capacity is None else [self._verdict(self.capacity), *donations]

    def _verdict(self, capacity: int) -> str:
        verdict = f"It {'fits' if self.fits else 'does not fit'} in {_spell(capacity)}"
        if self.card is None:
            return f"{verdict}."
        verdict += f", the {capacity / self.card:.0%} of this GPU that JAX may allocate."
        if self.fits:
            return verdict
        fraction = math.ceil(100 * self.peak / self.card) / 100
        if fraction > _HIGHEST_FRACTION:
            return f"{verdict} No higher fraction would do."
        return f"{verdict} It fits with {fraction_variable()}={fraction:.2f}."


def worth_listing(buffers: tuple[Buffers, ...], peak: int) -> tuple[Buffers, ...]:
    """The largest is always listed, since even small temporaries may be what tips a step over."""
    rest = [each for each in buffers[1:_MOST_BUFFER_ROWS] if each.size >= _LEAST_SHARE * peak]
    return (*buffers[:1], *rest)


def _place(line: Line) -> str:
    return f"{PurePath(line.file).name}:{line.number}"


def _spell(size: int) -> str:
    for unit, factor in ("GB", 10**9), ("MB", 10**6), ("kB", 10**3):
        if size >= factor:
            return f"{size / factor:,.2f} {unit}"
    return f"{size} B"
