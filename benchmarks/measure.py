"""Timing contestants in turn, so that each ratio comes from one run on one machine."""

import gc
import itertools
import time

import numpy as np

THREADS = 2


def timed(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def cycle(step, batches):
    """A contestant: each call takes the next batch, and returns the seconds that it took."""
    batches = itertools.cycle(batches)

    def run():
        batch = next(batches)
        return timed(lambda: step(batch))

    return run


def race(contestants, rounds=9, steps=5):
    """Each contestant's median seconds in each round. Each turn starts with an untimed step."""
    for contestant in contestants.values():
        for _ in range(3):
            contestant()
    gc.collect()
    times = {name: [] for name in contestants}
    for number in range(rounds):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            times[name].append(np.median([contestants[name]() for _ in range(steps + 1)][1:]))
    return {name: np.array(values) for name, values in times.items()}


def ms(times):
    return f"{float(f'{1e3 * np.median(times):.3g}'):g} ms"


def spread(ratios, form="{:.2f}"):
    """The median over the rounds, and the quartiles."""
    low, middle, high = (form.format(x) for x in np.percentile(ratios, [25, 50, 75]))
    return f"{middle} ({low} to {high})"


def extra(times, base):
    return spread(times / base - 1, "{:+.0%}")


def show(header, rows):
    """A Markdown table."""
    for number, row in enumerate(itertools.chain([header], rows)):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
        if number == 0:
            print("|" + "---|" * len(header))
    print()
