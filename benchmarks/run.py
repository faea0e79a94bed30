"""What stable_state costs beside bare optax and `lax`, and beside the `astype` workaround.

python benchmarks/run.py            # everything
python benchmarks/run.py scan eager # the measures whose names contain these words
python benchmarks/run.py storage    # the table of narrow settings
python benchmarks/run.py fused      # the time of a step under fuse_backward, and of tracing it
"""

import itertools
import platform
import sys

import equinox
import fused
import jax
import measures
import optax
import storage


def print_table(header, rows):
    print()
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)


def main(words):
    def wanted(name):
        return not words or any(word.lower() in name.lower() for word in words)

    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in (jax, optax, equinox))
    print(f"{versions}; Python {platform.python_version()}; {jax.devices()[0].device_kind}")
    for header, table in (
        (["Measure", "Baseline", "`astype`", "stable_state"], measures.OVERHEAD),
        (["Function", "10,000 leaves", "Growth for 10 times as many"], measures.GROWTH),
    ):
        names = list(filter(wanted, table))
        if names:
            print_table(
                header, ([name, *measure()] for name, measure in table.items() if name in names)
            )
    if wanted("storage"):
        print_table(storage.HEADER, storage.rows())
    if wanted("fused"):
        print_table(fused.HEADER, fused.rows())
    if wanted("fused leaves"):
        print_table(fused.TRACING_HEADER, fused.tracing_rows())


if __name__ == "__main__":
    main(sys.argv[1:])
