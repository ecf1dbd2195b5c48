"""Runs the workers of a job as threads of the test."""

import threading
import time


def outcomes(stores, work, timeout=60):
    """Call `work(store)` for all stores at once, and return what each returned or raised."""
    results = [None] * len(stores)

    def run(position):
        try:
            results[position] = work(stores[position])
        except BaseException as error:
            results[position] = error

    # Daemons, so that a stuck worker fails its test and does not hold up the run.
    threads = [threading.Thread(target=run, args=(n,), daemon=True) for n in range(len(stores))]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + timeout
    for position, thread in enumerate(threads):
        thread.join(max(0, deadline - time.monotonic()))
        if thread.is_alive():
            results[position] = Stuck(f"worker {position} was still running after {timeout} s")
    return list(results)


def run_workers(stores, work, timeout=60):
    """Like `outcomes`, but raises a worker's failure, for preference one that is not a symptom."""
    results = outcomes(stores, work, timeout)
    failures = [result for result in results if isinstance(result, BaseException)]
    if failures:
        raise min(failures, key=lambda error: isinstance(error, Stuck | TimeoutError))
    return results


class Stuck(AssertionError):
    """A worker did not finish."""
