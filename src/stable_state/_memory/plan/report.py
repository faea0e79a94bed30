"""The result of `memory`, and how it is shown as text and as HTML."""

import dataclasses
import math
from pathlib import PurePath

import jax

from ..._core.messages.formatting import html_table, shorten, spell_bytes
from ..._core.messages.sites import Line
from .buffers import Buffers
from .limits import HIGHEST_FRACTION, HOST_LIMIT_VARIABLE, fraction_variable

_LEAST_SHARE = 0.01  # of the peak. Smaller rows are folded into one.
_MOST_BUFFER_ROWS = 8
# A real GPU may choose cuBLAS kernels, which need a workspace, and its free memory is fragmented.
_MARGIN = 0.02  # of the card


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
            card, or what `XLA_CLIENT_MEM_FRACTION` says. If JAX's pool may grow, it is 98%.
        card: The whole memory of the GPU, if the device is one.
        host_capacity: The pinned host memory that XLA may allocate beside a GPU. It is 64 GiB, or
            what `XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB` says.
        fusing: A sentence for each `fuse_backward` in the step, which says whether it rewrote
            anything, and if not, why.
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
    host_capacity: int | None
    fusing: tuple[str, ...]
    compiled: jax.stages.Compiled = dataclasses.field(compare=False)

    @property
    def margin(self) -> int:
        """The room that a step needs beyond its peak on a GPU, which is 2% of the card."""
        return int(_MARGIN * (self.card or 0))

    @property
    def fits(self) -> bool | None:
        """Whether the peak and the margin are within `capacity`, and `host` within its limit.

        It is `None` if the capacity is not known.
        """
        if self.capacity is None:
            return None
        return self.peak + self.margin <= self.capacity and not self._exceeds_host

    @property
    def _exceeds_host(self) -> bool:
        return self.host_capacity is not None and self.host > self.host_capacity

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
            return name, place, spell_bytes(size), f"{size / (self.peak or 1):.0%}", source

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
        return [*rows, ("host memory", "", spell_bytes(self.host), "", "")] if self.host else rows

    def _notes(self) -> list[str]:
        donations = [
            f"The argument {name} is not donated, so its new value takes as much memory again. "
            "Name it in jit's donate_argnums."
            for name in self.not_donated
        ]
        return [*self._verdict(), *self._verdict_on_host(), *donations, *self.fusing]

    def _verdict(self) -> list[str]:
        if self.capacity is None:
            return []
        needed = self.peak + self.margin
        outcome = "fits" if needed <= self.capacity else "does not fit"
        verdict = f"{'The peak' if self._exceeds_host else 'It'} {outcome} in "
        verdict += spell_bytes(self.capacity)
        if self.card is None:
            return [f"{verdict}."]
        verdict += f", the {self.capacity / self.card:.0%} of this GPU that JAX may allocate."
        fraction = math.ceil(100 * needed / self.card) / 100
        if needed > self.capacity and fraction > HIGHEST_FRACTION:
            verdict += " No higher fraction would do."
        elif needed > self.capacity:
            verdict += (
                f" This plan needs {fraction_variable()}={fraction:.2f}. Set that and plan again, "
                "since XLA recomputes less when it has more room."
            )
        margin = spell_bytes(self.margin)
        return [verdict, f"That counts a margin of {margin} for workspaces and fragmentation."]

    def _verdict_on_host(self) -> list[str]:
        if self.host_capacity is None or not self._exceeds_host:
            return []
        return [
            f"It does not fit in the {spell_bytes(self.host_capacity)} of host memory that XLA may "
            f"pin. If the machine has more, set {HOST_LIMIT_VARIABLE}="
            f"{math.ceil((1 + _MARGIN) * self.host / 2**30)}."
        ]


def worth_listing(buffers: tuple[Buffers, ...], peak: int) -> tuple[Buffers, ...]:
    """The largest is always listed, since even small temporaries may be what tips a step over."""
    rest = [each for each in buffers[1:_MOST_BUFFER_ROWS] if each.size >= _LEAST_SHARE * peak]
    return (*buffers[:1], *rest)


def _place(line: Line) -> str:
    return f"{PurePath(line.file).name}:{line.number}"
