"""Stand-ins for time, which do not depend on what else the machine does."""

import cProfile
import pstats
import tracemalloc
from contextlib import contextmanager


@contextmanager
def planning_cost():
    """A list that ends with the count of Python's calls, and the most bytes held at once."""
    cost = []
    tracemalloc.start()
    try:
        with cProfile.Profile() as profile:
            yield cost
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    cost += pstats.Stats(profile).total_calls, peak


def work_of(tasks):
    return sum(problem.flops for problem, _ in tasks), sum(problem.bytes_moved for problem, _ in tasks)
