"""Tasks that leave checkpoints, so that a run can resume, and the threads or cluster that do them.

A task is a function without arguments, and the path of its checkpoint. For an ``.npz`` the function
returns the arrays. For any other file it is given the path to write.
"""

import hashlib
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from cisi_helpers import parallel
from cisi_helpers.errors import InputError, reading
from cisi_helpers.io.atomic import atomic_file

_MARKER = "cisi-cells-unfinished"
_MOST_THREADS = 8  # by default, since each holds a tile
_CONNECT_SECONDS, _FIRST_WORKER_SECONDS = 10, 300
Arrays = dict[str, Any]


def save(checkpoint: Path, task: Callable) -> None:
    """Do a task, and store its checkpoint whole or not at all."""
    with atomic_file(checkpoint) as draft:
        if checkpoint.suffix == ".npz":
            np.savez(draft, **task())
        else:
            task(draft)
        with draft.open("r+b") as file:
            os.fsync(file.fileno())  # or a power cut could leave a file that only looks whole


def load(checkpoint: Path, *names: str) -> Arrays:
    """The named arrays of a checkpoint, or all."""
    with reading(checkpoint, "a checkpoint (delete it and run again)"), np.load(checkpoint) as file:
        return {name: file[name] for name in names or file.files}


def is_whole(checkpoint: Path) -> bool:
    """Whether an earlier run finished this checkpoint."""
    return zipfile.is_zipfile(checkpoint) if checkpoint.suffix == ".npz" else checkpoint.exists()


@cache
def code_version() -> str:
    """Changes with any line of the code that shapes a checkpoint."""
    package = Path(__file__).parents[1]
    parts = [package / part for part in ("imaging", "io/images", "pipeline", "sensing/neural")]
    text = "".join(path.read_text("utf-8") for part in parts for path in sorted(part.rglob("*.py")))
    return hashlib.sha256(text.encode()).hexdigest()


def fingerprint(description: object, files: Iterable[Path] = ()) -> str:
    """A name for checkpoints, which changes with the description, the files or our code."""
    text = re.sub(r"(<function \w+) at 0x\w+", r"\1", repr(description))  # no memory addresses
    digest = hashlib.sha256(f"{code_version()}{text}".encode())
    for path in files:
        with reading(path, "a file"):
            # The change time also moves when a copy keeps the size and the modification time.
            stat = path.stat()
        state = (str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        digest.update(repr(state).encode())
    return digest.hexdigest()[:16]


@contextmanager
def workspace(folder: Path) -> Iterator[Callable[[], None]]:
    """Claim the folder of checkpoints for this run alone, and keep it if a later run can use it.

    Yields a function to call when none will.
    """
    marker, lock = folder / _MARKER, FileLock(folder / "lock", timeout=0)
    if folder.exists() and not marker.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is in the way of the unfinished work. Move it.")
    folder.mkdir(parents=True, exist_ok=True)
    marker.touch()
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing the same output, in {folder}.") from None
    try:
        yield marker.unlink
    finally:
        lock.release()
        if not marker.exists() or not any(folder.glob("*/**/*.npz")):
            shutil.rmtree(folder, ignore_errors=True)


def _work(checkpoint: Path, task: Callable, version: str) -> str | None:
    """Do a task, here or on another machine. A fault is returned, not raised."""
    if version != code_version():
        return "A worker has another version of cisi-helpers. Install the same on all."
    if not checkpoint.parent.is_dir():
        return "A worker cannot see the output. Mount it and the images at the same path on all."
    try:
        save(checkpoint, task)
    except InputError as error:
        return str(error)
    return None


@dataclass
class Workers:
    """Runs tasks for several images at once, so that none idles while one image ends a stage."""

    submit: Callable[[Callable[[], str | None]], Any]  # returns a future
    waiters: ThreadPoolExecutor  # a thread for each image in hand, which only waits for tasks
    on_task_done: Callable[[], None]
    lost_worker: tuple[type[Exception], ...] = ()

    def attempt(self, tasks: Mapping[Path, Callable], counted: bool = True) -> list[str | None]:
        """Make the checkpoints that are missing. Return each task's fault, or None."""
        futures, faults = {}, []
        for path in filterfalse(is_whole, tasks):
            path.parent.mkdir(parents=True, exist_ok=True)
            # Bound beforehand, so that Dask takes a task as one value and does not look inside.
            futures[path] = self.submit(partial(_work, path, tasks[path], code_version()))
        for path in tasks:
            try:
                faults.append(futures[path].result() if path in futures else None)
            except self.lost_worker:
                faults.append("Workers died on it. Give them more memory, or lower `tile_size=`.")
            if counted:
                self.on_task_done()
        return faults

    def run_all(self, tasks: Mapping[Path, Callable], counted: bool = True) -> list[Path]:
        """Make the checkpoints that are missing, and raise the first fault."""
        if fault := next(filter(None, self.attempt(tasks, counted)), None):
            raise InputError(fault)
        return list(tasks)

    def run(self, checkpoint: Path, function: Callable, *arguments: object) -> Path:
        """Make one checkpoint if it is missing, as a step too small to count as progress."""
        return self.run_all({checkpoint: partial(function, *arguments)}, counted=False)[0]

    def each_image(self, stages: Mapping[str, Callable], failed: dict[str, str]) -> dict[str, Any]:
        """Call each image's stages, and return the results by name. Faults go into ``failed``."""
        futures, results = {name: self.waiters.submit(stages[name]) for name in stages}, {}
        for name, future in futures.items():
            while not future.done():
                wait([future], timeout=1)  # Windows sees Ctrl-C only between waits
            try:
                results[name] = future.result()
            except InputError as fault:
                failed[name] = str(fault)
        return results


@contextmanager
def start_workers(
    n_threads: int | None, scheduler: str | None, on_task_done: Callable[[], None]
) -> Iterator[Workers]:
    """Threads in this process, or the workers of a running Dask scheduler."""
    # The executor stops first, which frees the threads that wait for its tasks.
    with ExitStack() as afterwards, ExitStack() as stack:
        if scheduler is None:
            count = n_threads or min(parallel.n_threads(), _MOST_THREADS)
            pool = ThreadPoolExecutor(count)
            stack.callback(pool.shutdown, cancel_futures=True)
            workers = Workers(pool.submit, ThreadPoolExecutor(count + 1), on_task_done)
        else:
            workers = stack.enter_context(_dask_workers(scheduler, on_task_done))
        afterwards.callback(workers.waiters.shutdown)
        stack.callback(workers.waiters.shutdown, wait=False, cancel_futures=True)
        yield workers


@contextmanager
def _dask_workers(scheduler: str, on_task_done: Callable[[], None]) -> Iterator[Workers]:
    try:
        from distributed import Client, KilledWorker
        from distributed.client import ClosedClientError
        from distributed.comm import CommClosedError
    except ImportError as error:
        raise InputError("`scheduler=` needs Dask: install cisi-helpers[dask].") from error
    if not scheduler.strip():
        raise InputError("`scheduler=` needs an address such as tcp://127.0.0.1:8786.")
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"No Dask scheduler answers at {scheduler}: {error}") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except TimeoutError as error:
            raise InputError(f"The scheduler at {scheduler} has no workers.") from error
        count = max(2 * client.scheduler_info().get("total_threads", 1), _MOST_THREADS)
        submit = partial(client.submit, pure=False)
        try:
            yield Workers(submit, ThreadPoolExecutor(count), on_task_done, (KilledWorker,))
        except (CancelledError, ClosedClientError, CommClosedError) as error:
            raise InputError(f"Lost the cluster at {scheduler}. Run again to resume.") from error
