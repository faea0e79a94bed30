"""Finding the temporaries that are live at the peak, in the text files that XLA dumps.

    *buffer-assignment.txt    the values in the temporary allocation, with their sizes and types
    *live-range.txt           the positions in the schedule between which each value is live
    *after_optimizations.txt  each instruction's stack frame, which leads to a source line

Whatever this cannot read, it leaves out.
"""

import collections
import itertools
import linecache
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from ..._core.messages.sites import Line, Owner, owner, short_name

# A line in these says little. The model or the step that called them says more.
_FRAMEWORKS = {"equinox", "flax", "jaxtyping", "optax"}
_MOST_HOPS = 4


class Buffers(NamedTuple):
    """The temporaries that have one type and come from one source line.

    Attributes:
        type: The dtype and the shape on one device, as in `"f32[4,2048]"`.
        count: How many of them are live at the peak.
        size: Their bytes together.
        line: The `.file`, `.number` and `.text` of the line that makes them, or `None`.
        called_from: If that line is in a library's model, the user's line that leads to it.
    """

    type: str
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    size: int
    line: Line | None
    called_from: Line | None


class _Value(NamedTuple):
    name: str
    type: str
    size: int
    offset: int
    start: int
    end: int


def live_at_peak(folder: Path) -> tuple[Buffers, ...]:
    """Returns the groups of temporaries, from the largest to the smallest."""
    assignment, ranges, module = (
        _largest_file(folder, ending)
        for ending in ("buffer-assignment.txt", "live-range.txt", "after_optimizations.txt")
    )
    values = list(_temporaries(assignment, ranges))
    if not values:
        return ()
    changes: collections.Counter[int] = collections.Counter()
    for value in values:
        changes[value.start] += value.size
        changes[value.end + 1] -= value.size
    positions = sorted(changes)
    totals = list(itertools.accumulate(changes[position] for position in positions))
    peak = positions[totals.index(max(totals))]
    # An operation that works in place has two values at one offset.
    live = {x.offset: x for x in values if x.start <= peak <= x.end}

    sources = _Sources(module)
    groups = collections.defaultdict(list)
    for value in live.values():
        groups[value.type, *sources.lines_of(value.name)].append(value.size)
    found = [Buffers(kind, len(x), sum(x), *lines) for (kind, *lines), x in groups.items()]
    return tuple(sorted(found, key=lambda buffers: -buffers.size))


def _largest_file(folder: Path, ending: str) -> str:
    """On a real GPU, the small programs that XLA times to choose its kernels are dumped too."""
    files = sorted(folder.glob(f"*planned_step*{ending}"), key=lambda file: file.stat().st_size)
    return files[-1].read_text(errors="replace") if files else ""


def _temporaries(assignment: str, ranges: str) -> Iterator[_Value]:
    spans = re.findall(r"^ +(\S+)\{([\d,]*)\}:(\d+)-(\d+)$", ranges, re.MULTILINE)
    span_of = {(name, index): (int(start), int(end)) for name, index, start, end in spans}
    pattern = r"value: <\d+ ([^\s{]+)(?:\{([\d,]*)\})?.*\(size=(\d+),offset=(\d+)\): (\w+\[.*?\])"
    values = []
    for allocation in re.split(r"^allocation ", assignment, flags=re.MULTILINE):
        header = allocation.partition("\n")[0]
        if "preallocated-temp" in header and "color" not in header:  # Host memory has a color.
            values += re.findall(pattern, allocation.partition("\n\n")[0])
    last_end: dict[str, int] = {}
    for span, (name, _, size, offset, kind) in sorted(
        (span_of[value[:2]], value) for value in values if value[:2] in span_of
    ):
        start = max(span[0], last_end.get(offset, -1) + 1)  # It may take over a buffer in place.
        if start <= span[1]:
            last_end[offset] = span[1]
            yield _Value(name, kind, int(size), int(offset), start, span[1])


class _Sources:
    """The source lines of a module's instructions."""

    def __init__(self, module: str) -> None:
        def table(title: str, pattern: str) -> dict[int, tuple[str, ...]]:
            text = module.partition(f"\n{title}\n")[2].partition("\n\n")[0]
            rows = re.findall(rf"^(\d+) {pattern}", text, re.MULTILINE)
            return {int(number): tuple(rest) for number, *rest in rows}

        self._files = table("FileNames", r'"(.*)"$')
        self._locations = table("FileLocations", r"\{file_name_id=(\d+) \S+ line=(\d+)")
        self._frames = table("StackFrames", r"\{file_location_id=(\d+) parent_frame_id=(\d+)")
        self._frame_of: dict[str, int] = {}
        self._neighbours = collections.defaultdict(list)
        instructions = re.findall(r"^ +(ROOT )?%(\S+) = (.*)|^%(\S+) \(", module, re.MULTILINE)
        computation = ""
        for is_root, name, text, header in instructions:
            computation = header or computation
            if frame := re.search(r"stack_frame_id=(\d+)", text):
                self._frame_of[name] = int(frame[1])
            if is_root:
                self._neighbours[computation].insert(0, name)
            for other in re.findall(r"%([\w.-]+)", text):
                self._neighbours[name].append(other)
                self._neighbours[other].append(name)

    def lines_of(self, instruction: str) -> tuple[Line | None, Line | None]:
        """A copy or an empty buffer has no line of its own, and takes its nearest neighbour's."""
        ring = [instruction]
        seen = set(ring)
        for _ in range(_MOST_HOPS):
            for name in ring:
                lines = [line for line in self._stack(name) if not _is_framework(line.file)]
                if lines:
                    users = [line for line in lines if owner(line.file) is Owner.USER]
                    return lines[0], users[0] if users and users[0] is not lines[0] else None
            ring = list(
                dict.fromkeys(x for n in ring for x in self._neighbours[n] if x not in seen)
            )
            seen.update(ring)
        return None, None

    def _stack(self, instruction: str) -> Iterator[Line]:
        """The first frame has no parent. Some releases of XLA print every parent one too high."""
        frame = self._frame_of.get(instruction, 0)
        while frame in self._frames:
            location, parent = self._frames[frame]
            file, number = self._locations[int(location)]
            path = _unescaped(self._files[int(file)][0])
            if PurePath(path).parent == PurePath(__file__).parent:
                return  # The frames beyond this one called `memory`, and not the step.
            yield Line(path, int(number), linecache.getline(path, int(number)).strip())
            frame = min(int(parent) - int(self._frames[1][1]), frame - 1)


def _unescaped(text: str) -> str:
    """XLA writes a string as C does, with its UTF-8 bytes in octal."""
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def _is_framework(file: str) -> bool:
    if owner(file) is Owner.LIBRARY:
        return PurePath(short_name(file)).parts[0] in _FRAMEWORKS
    return owner(file) is Owner.MACHINERY
