"""Run independent tasks in parallel with dask.distributed."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

from eorlab.errors import EorlabError
from eorlab.runtime.memory import convert_allocation_errors, get_memory_budget
from eorlab.runtime.workers import run_local_worker

CONNECT_TIMEOUT_S = 10
WORKER_START_TIMEOUT_S = 300
# Further tasks are submitted as pending ones finish, so that a long list starts without delay.
MAX_PENDING_TASKS = 2000
# Private memory of an idle worker process that has imported PyTorch.
WORKER_OVERHEAD_BYTES = 3e8


def get_cpu_count() -> int:
    """Return the number of CPU cores available to this process, respecting any container quota."""
    from dask.system import CPU_COUNT

    return CPU_COUNT


@contextmanager
def connect_client(
    scheduler: str | None, task_count: int, bytes_per_task: float = 0, max_workers: int | None = None
) -> Iterator[Any]:
    """Yield a client of `scheduler`, or of a local cluster of single-threaded workers if `scheduler` is None.

    The local worker count is limited by the cores, `task_count`, `max_workers` and the memory for `bytes_per_task`.
    """
    with ExitStack() as stack:
        worker_limit = min(task_count, max_workers or task_count)
        worker_count = 0 if scheduler else _count_local_workers(worker_limit, bytes_per_task)
        # A partly started cluster or client cannot be closed, so use a thread that KeyboardInterrupt does not reach.
        with ThreadPoolExecutor(1) as executor:
            client = executor.submit(_start_client, stack, scheduler, worker_count).result()
        if scheduler is None:
            client.wait_for_workers(1, WORKER_START_TIMEOUT_S)
        yield client


def map_tasks[Item, Result](
    task: Callable[..., Result],
    items: Sequence[Item],
    *shared_arguments: Any,
    bytes_per_task: float,
    scheduler: str | None,
    workers: int | None,
) -> Iterator[tuple[Item, Result]]:
    """Yield (item, task(item, *shared_arguments)) in completion order.

    If `workers` is 0 and `scheduler` is None, the tasks run in this process.
    """
    if (workers == 0 and scheduler is None) or not items:
        with convert_allocation_errors():
            yield from ((item, task(item, *shared_arguments)) for item in items)
        return
    with connect_client(scheduler, len(items), bytes_per_task, workers) as client:
        yield from submit_tasks(client, task, items, *shared_arguments)


def _count_local_workers(max_workers: int, bytes_per_task: float) -> int:
    memory_limit = int(get_memory_budget(per_process=False) // (bytes_per_task + WORKER_OVERHEAD_BYTES))
    return max(1, min(get_cpu_count(), max_workers, memory_limit))


def _start_client(stack: ExitStack, scheduler: str | None, worker_count: int) -> Any:
    from distributed import Client

    address = scheduler or _start_cluster(stack, worker_count)
    try:
        return stack.enter_context(Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False))
    except (OSError, ValueError) as error:
        raise EorlabError(
            f"No dask scheduler answers at {scheduler}. Check the address, or omit it to run locally."
        ) from error


def _start_cluster(stack: ExitStack, worker_count: int) -> Any:
    from distributed import LocalCluster

    cluster = LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )
    stack.enter_context(cluster)
    for _ in range(worker_count):
        stack.enter_context(run_local_worker(cluster.scheduler_address, max(1, get_cpu_count() // worker_count)))
    return cluster


def submit_tasks[Item, Result](
    client: Any, task: Callable[..., Result], items: Sequence[Item], *shared_arguments: Any
) -> Iterator[tuple[Item, Result]]:
    """Yield (item, task(item, *shared_arguments)) in completion order. A task is retried if its worker dies."""
    import dask
    from distributed import KilledWorker, as_completed

    # Submitted as tasks instead of scattered, so that the scheduler can recompute them after losing a worker.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
        shared_futures = [client.submit(_get_argument, value, pure=False) for value in shared_arguments]
    submitted = ((client.submit(task, item, *shared_futures, pure=False), item) for item in items)
    pending = dict(islice(submitted, MAX_PENDING_TASKS))
    for future in (completed := as_completed(list(pending), loop=client.loop)):
        pending |= (next_tasks := dict(islice(submitted, 1)))
        completed.update(list(next_tasks))
        try:
            with convert_allocation_errors():
                result = future.result()
        except KilledWorker as error:
            raise EorlabError(
                "Workers were repeatedly killed while running one task, probably for lack of memory. "
                "Increase the memory per worker; a rerun computes only the missing results."
            ) from error
        yield pending.pop(future), result
        future.release()


def _get_argument(value: Any) -> Any:
    return value
