import time


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def best_of(rounds, *functions):
    """The least time of each, taken in turns so that they meet the same load."""
    return [
        min(each)
        for each in zip(*([seconds(f) for f in functions] for _ in range(rounds)), strict=True)
    ]
