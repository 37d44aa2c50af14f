"""Local dask workers, as processes of their own that never import the user's script."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
WORKER_OPTIONS = (
    "--no-nanny",
    "--no-dashboard",
    "--nthreads=1",
    "--memory-limit=0",
    "--host=127.0.0.1",
    "--dashboard-address=127.0.0.1:0",
    f"--preload={__name__}",
)
WORKER_ENVIRONMENT = {
    # By default glibc returns every freed array immediately, and page faults are frequent.
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "PYTHONHASHSEED": "1",
    "DASK_LOGGING__DISTRIBUTED": "critical",
    # The profiler would take the interpreter lock from the task 100 times a second, for a dashboard that is off.
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}


def build_worker_environment(thread_count: int) -> dict[str, str]:
    """Return a worker's environment. The user's thread limits take precedence over `thread_count`."""
    thread_limits = dict.fromkeys(THREAD_VARIABLES, os.environ.get("OMP_NUM_THREADS", str(thread_count)))
    import_path = os.pathsep.join(path or os.curdir for path in sys.path)
    return thread_limits | os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": import_path}


@contextmanager
def run_local_worker(scheduler_address: str, thread_count: int) -> Iterator[None]:
    """Run one worker process until the context exits, and replace it whenever it dies."""
    # -P keeps the working directory's modules from shadowing libraries.
    command = [sys.executable, "-P", "-m", "dask", "worker", scheduler_address, *WORKER_OPTIONS]
    environment, lock, is_closing = build_worker_environment(thread_count), threading.Lock(), False

    def start_process() -> subprocess.Popen[bytes]:
        # In a session of its own the worker does not receive Ctrl-C; its parent stops it.
        return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)

    process = start_process()

    def supervise_process() -> None:
        nonlocal process
        while process.wait():
            with lock:
                if is_closing:
                    return
                process = start_process()

    threading.Thread(target=supervise_process, daemon=True).start()
    try:
        yield
    finally:
        with lock:
            is_closing = True
            process.kill()
        process.communicate()


def dask_setup(worker: object) -> None:
    """Exit when standard input closes, so that a killed parent leaves no worker. dask calls this in each worker."""

    def wait_for_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=wait_for_parent, daemon=True).start()
