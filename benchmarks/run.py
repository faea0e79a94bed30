"""What stable_state costs beside bare optax and `lax`, and beside the `astype` workaround.

python benchmarks/run.py            # everything
python benchmarks/run.py scan eager # the measures whose names contain these words
"""

import platform
import sys
import warnings

import equinox
import jax
import measures
import optax

import stable_state as ss


def main(words):
    warnings.simplefilter("ignore", ss.PrecisionWarning)
    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in (jax, optax, equinox))
    print(f"{versions}; Python {platform.python_version()}; {jax.devices()[0].device_kind}\n")
    print("| Measure | Baseline | `astype` | stable_state | Bar | Goal |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, (measure, bar, goal) in measures.ALL.items():
        if not words or any(word.lower() in name.lower() for word in words):
            print(f"| {' | '.join([name, *measure(), bar, goal])} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
