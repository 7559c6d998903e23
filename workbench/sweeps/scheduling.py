"""Where a sweep's cells run: here, in local worker processes, or on the user's executor."""

import itertools
import os
import pickle
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed, wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from workbench.backends.base import Backend
from workbench.backends.process.pickling import pickled
from workbench.backends.process.serving import follow_parent
from workbench.backends.process.worker import WORKER, Worker
from workbench.errors import Crashed, Unsupported, WorkbenchError
from workbench.interrupts import held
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
_POLL_SECONDS = 0.05
# loky would take compiled kernels for a leak, and replace a worker that has grown by 300 MB.
_KEEP_WARM = {"LOKY_MAX_MEMORY_LEAK_SIZE": "4e9"}

Finished = Generator[tuple[tuple[int, int], Report], None, None]
Tasks = dict[Future[Any], list[tuple[int, "Batch"]]]
_local: Any = None


@dataclass(frozen=True)
class Batch:
    """The cells of one case. They run together, since they share references."""

    case: Case
    backends: tuple[Backend, ...]
    cells: tuple[Options, ...]
    settings: dict[str, Any]
    keep: str

    def reports(self, side_by_side: bool = False) -> Generator[Report, None, None]:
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
        except (Crashed, Unsupported):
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
    futures: dict[Future[Report], Worker] = {}
    try:
        with held():
            for options, (threads, worker) in zip(cells, itertools.cycle(lanes)):
                futures[threads.submit(report, options, worker)] = worker
        yield from (future.result() for future in futures)
    finally:
        with held():
            for threads, _ in lanes:
                threads.shutdown(wait=False, cancel_futures=True)
            killed = set()
            # Again and again, since a cell may be about to start a worker.
            while running := [future for future in futures if not future.done()]:
                for future in running:
                    futures[future].kill()
                    killed.add(futures[future])
                wait(running, _POLL_SECONDS)
            for worker in killed:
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
        is_worth_it = is_long or (_local and len(waiting) > _TASKS_PER_WORKER)
        if can_move and is_worth_it and _cores() > 1 and (can_move := _start_local_workers()):
            yield from _on_local_workers(waiting)
            return
        start = time.monotonic()
        yield from _here(*waiting.pop(0))
        seconds.append(time.monotonic() - start)
    if executor is not None:
        futures: Tasks = {}
        try:
            yield from _spread(waiting, executor, 1, futures)
        finally:
            for future in futures:
                future.cancel()


def _here(index: int, batch: Batch) -> Finished:
    with closing(batch.reports(side_by_side=True)) as reports:  # or its threads would run on
        yield from (((index, cell), report) for cell, report in enumerate(reports))


def _start_local_workers() -> bool:
    global _local
    from loky import get_reusable_executor

    try:
        with held():
            _local = get_reusable_executor(
                _cores(),
                timeout=_IDLE_SECONDS,
                initializer=follow_parent,
                initargs=(os.getpid(),),
                env=_KEEP_WARM | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            )
    except (OSError, NotImplementedError):  # such as a container with no /dev/shm
        return False
    return True


def _on_local_workers(waiting: list[tuple[int, Batch]]) -> Finished:
    global _local
    size = min(8, -(-len(waiting) // (_cores() * _TASKS_PER_WORKER)))
    try:
        yield from _spread(waiting, _local, size, {})
    except BaseException:
        # The tasks are not cancelled first: loky's thread would fail on them, with a traceback.
        with held():
            _local.shutdown(kill_workers=True)
            _local = None
        raise


def _spread(
    waiting: list[tuple[int, Batch]], executor: Executor, size: int, futures: Tasks
) -> Finished:
    """`futures` is left with the tasks that have not been collected."""
    code = [function for each in waiting[0][1].backends for function in each.functions()]
    for first in range(0, len(waiting), size):
        group = waiting[first : first + size]
        message = pickled([batch for _, batch in group], *code)
        with held():  # this may start workers, which could not yet ignore an interrupt
            futures[executor.submit(_run_batches, message)] = group
    for future in as_completed(list(futures)):
        group = futures.pop(future)
        if isinstance(future.exception(), WorkbenchError | KeyboardInterrupt | None):
            for (index, batch), reports in zip(group, future.result(), strict=True):
                backends = (each for each in batch.backends for _ in batch.cells)
                for cell, (backend, report) in enumerate(zip(backends, reports, strict=True)):
                    yield (index, cell), replace(report, case=batch.case, backend=backend)
        else:
            # The executor lost its worker. Isolated, these cells get verdicts even if they killed it.
            for index, batch in group:
                isolated = tuple(replace(each, isolate=True) for each in batch.backends)
                yield from _here(index, replace(batch, backends=isolated))


def _run_batches(message: bytes) -> list[list[Report]]:
    """The caller has the cases and back ends already, and a plain pickle may not carry them."""
    return [
        [replace(report, case=None, backend=None) for report in batch.reports()]
        for batch in pickle.loads(message)
    ]


def _cores() -> int:
    from loky import cpu_count

    return cpu_count()
