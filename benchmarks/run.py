"""What stable_state costs beside bare optax and `lax`, and beside the `astype` workaround.

python benchmarks/run.py            # everything
python benchmarks/run.py scan eager # the measures whose names contain these words
python benchmarks/run.py storage    # the table of narrow settings
"""

import itertools
import platform
import sys
import warnings

import equinox
import jax
import measures
import optax
import storage

import stable_state as ss


def print_table(header, rows):
    print()
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)


def main(words):
    def wanted(name):
        return not words or any(word.lower() in name.lower() for word in words)

    warnings.simplefilter("ignore", ss.PrecisionWarning)
    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in (jax, optax, equinox))
    print(f"{versions}; Python {platform.python_version()}; {jax.devices()[0].device_kind}")
    if names := list(filter(wanted, measures.ALL)):
        rows = ([name, *measures.ALL[name]()] for name in names)
        print_table(["Measure", "Baseline", "`astype`", "stable_state"], rows)
    if wanted("storage"):
        print_table(storage.HEADER, storage.rows())


if __name__ == "__main__":
    main(sys.argv[1:])
