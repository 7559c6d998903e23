"""Where a sweep's cells run: here, in local worker processes, or on the user's executor."""

import itertools
import os
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from workbench.backends.base import Backend
from workbench.backends.process.pickling import pickled
from workbench.backends.process.worker import WORKER, Worker, follow_parent
from workbench.errors import Crashed, WorkbenchError
from workbench.options import Options
from workbench.reports.report import Report
from workbench.testcases.case import Case
from workbench.verdict.check import checked
from workbench.verdict.trial import Trial

# Starting local workers takes seconds, so they join only a sweep that has longer than that to go.
_WORTH_WORKERS = 4.0  # seconds
_TRIED_FIRST = 4  # cases
_TASKS_PER_WORKER = 16
_IDLE_SECONDS = 600
_MOST_BUILDERS = 4
# loky would take compiled kernels for a leak, and replace a worker that has grown by 300 MB.
_KEEP_WARM = {"LOKY_MAX_MEMORY_LEAK_SIZE": "4e9"}

Finished = Iterator[tuple[tuple[int, int], Report]]
_local: Any = None


@dataclass(frozen=True)
class Batch:
    """The cells of one case. They run together, since they share references."""

    case: Case
    backends: tuple[Backend, ...]
    cells: tuple[Options, ...]
    settings: dict[str, Any]
    keep: str

    def reports(self, side_by_side: bool = False) -> Iterator[Report]:
        shared: dict[Any, Any] = {}
        for backend in self.backends:

            def report(
                options: Options, worker: Worker = WORKER, backend: Backend = backend
            ) -> Report:
                made = checked(
                    Trial(self.case, options, backend, shared, worker=worker), self.settings
                )
                is_kept = self.keep == "all" or (self.keep == "failures" and made.failed)
                return made if is_kept else made.without_tensors()

            # Each cell of a user's kernel is a build of its own, which is nearly all of its time.
            is_building = backend.isolate and backend.guarded and len(self.cells) >= _MOST_BUILDERS
            # With no guard pages to fault on and no user's output to collect, cells can share a trip.
            if backend.isolate and not backend.guarded and not backend.functions():
                done = zip(self._in_one_trip(backend), self.cells, strict=True)
                yield from (each or report(options) for each, options in done)
            else:
                yield from (_in_turns if side_by_side and is_building else map)(report, self.cells)

    def _in_one_trip(self, backend: Backend) -> list[Report | None]:
        """A trip to the worker costs more than a small case. Whatever fails is left to run by itself."""
        inside = replace(
            self,
            backends=(replace(backend, isolate=False),),
            keep=self.keep.replace("failures", "none"),
        )
        try:
            (reports,), _ = WORKER.call(
                pickled(partial(_run_batches, pickled([inside]))), backend.timeout
            )
        except Crashed:
            return [None] * len(self.cells)
        return [
            None if each.failed else replace(each, case=self.case, backend=backend)
            for each in reports
        ]


@cache
def _builders() -> list[Worker]:
    return [WORKER, *(Worker() for _ in range(min(_cores(), _MOST_BUILDERS) - 1))]


def _in_turns(report: Callable[..., Report], cells: Sequence[Options]) -> Iterator[Report]:
    """A cell always goes to the same worker, which has its build from the last case."""
    lanes = [(ThreadPoolExecutor(1), worker) for worker in _builders()]
    futures = [
        threads.submit(report, options, worker)
        for options, (threads, worker) in zip(cells, itertools.cycle(lanes))
    ]
    try:
        yield from (future.result() for future in futures)
    finally:
        is_unfinished = not all(future.done() for future in futures)
        for threads, worker in lanes:
            threads.shutdown(wait=False, cancel_futures=True)
            if is_unfinished:
                worker.kill()
                threads.shutdown()
                worker.stop()


def finished(batches: Sequence[Batch], executor: Executor | None) -> Finished:
    """Each report as it is done, with its (case, cell) place."""
    waiting = list(enumerate(batches))
    # A function with isolate=False has been promised this process.
    can_move = all(each.built_in or each.isolate for each in batches[0].backends)
    seconds: list[float] = []
    while waiting and executor is None:
        is_long = (
            len(seconds) >= _TRIED_FIRST
            and min(seconds[-_TRIED_FIRST:]) * len(waiting) > _WORTH_WORKERS
        )
        if can_move and _cores() > 1 and (is_long or (_local and len(waiting) > _TASKS_PER_WORKER)):
            yield from _on_local_workers(waiting)
            return
        start = time.monotonic()
        yield from _here(*waiting.pop(0))
        seconds.append(time.monotonic() - start)
    if executor is not None:
        yield from _spread(waiting, executor, 1)


def _here(index: int, batch: Batch) -> Finished:
    return (((index, cell), report) for cell, report in enumerate(batch.reports(side_by_side=True)))


def _on_local_workers(waiting: list[tuple[int, Batch]]) -> Finished:
    global _local
    from loky import get_reusable_executor

    _local = get_reusable_executor(
        _cores(),
        timeout=_IDLE_SECONDS,
        initializer=follow_parent,
        initargs=(os.getpid(),),
        env=_KEEP_WARM | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
    )
    try:
        yield from _spread(
            waiting, _local, min(8, -(-len(waiting) // (_cores() * _TASKS_PER_WORKER)))
        )
    except (KeyboardInterrupt, GeneratorExit):
        _local.shutdown(kill_workers=True)
        _local = None
        raise


def _spread(waiting: list[tuple[int, Batch]], executor: Executor, size: int) -> Finished:
    code = [function for each in waiting[0][1].backends for function in each.functions()]
    futures: dict[Future[Any], list[tuple[int, Batch]]] = {}
    try:
        for first in range(0, len(waiting), size):
            group = waiting[first : first + size]
            futures[
                executor.submit(_run_batches, pickled([batch for _, batch in group], *code))
            ] = group
        for future in as_completed(list(futures)):
            group = futures.pop(future)
            if isinstance(future.exception(), WorkbenchError | None):
                for (index, batch), reports in zip(group, future.result(), strict=True):
                    backends = (each for each in batch.backends for _ in batch.cells)
                    for cell, (backend, report) in enumerate(zip(backends, reports, strict=True)):
                        yield (index, cell), replace(report, case=batch.case, backend=backend)
            else:
                # The executor lost its worker. Isolated, these cells get verdicts even if they killed it.
                for index, batch in group:
                    isolated = tuple(replace(each, isolate=True) for each in batch.backends)
                    yield from _here(index, replace(batch, backends=isolated))
    finally:
        for future in futures:
            future.cancel()


def _run_batches(message: bytes) -> list[list[Report]]:
    """The caller has the cases and back ends already, and a plain pickle may not carry them."""
    return [
        [replace(report, case=None, backend=None) for report in batch.reports()]
        for batch in pickle.loads(message)
    ]


def _cores() -> int:
    from loky import cpu_count

    return cpu_count()
