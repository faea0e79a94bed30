"""Times rivals in turn, so that a busy moment on the machine falls on all of them."""

import gc
import statistics
import time

import jax


def race(rivals, rounds, repeats=1):
    """Table cells: the first rival's median time, then each other's median ratio to it.

    A rival sets itself up and returns the function to time. A missing one is `None`.
    """
    present = [rival for rival in rivals if rival]
    times = {rival: [] for rival in present}
    for turn in range(-1, rounds):  # the first round warms up
        start = turn % len(present)
        for rival in present[start:] + present[:start]:
            seconds = _time(rival(), repeats)
            if turn >= 0:
                times[rival].append(seconds)
    baseline = times[rivals[0]]

    def ratio(rival):
        return statistics.median(a / b for a, b in zip(times[rival], baseline, strict=True))

    ratios = [f"{ratio(rival):.2f}x" if rival else "" for rival in rivals[1:]]
    return [f"{statistics.median(baseline) * 1e3:.4g} ms", *ratios]


def _time(function, repeats):
    gc.collect()  # left on, but every rival starts with the same empty heap
    start = time.perf_counter()
    for _ in range(repeats):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats
