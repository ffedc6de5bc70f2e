"""Parallel decoding, and the lifetime of worker processes."""

import multiprocessing
import os
import signal
import time
from itertools import count

import numpy as np
import psutil
import pytest
from PIL import Image

from usb_simis.data.decoding import ResizeSpec, decode_batches
from usb_simis.data.workers import map_in_parallel


@pytest.fixture(autouse=True)
def _use_two_workers(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)


def get_worker_pid(_):
    return os.getpid()


def test_decode_batches_gives_equal_results_with_processes_and_threads(data, monkeypatch):
    files = sorted(data.rglob("*.png"))
    images = [
        *files[:40],
        data / "missing.png",
        *files[40:60],
        Image.open(files[0]),
        lambda: "not picklable",
        *files[60:],
    ]
    expected = list(decode_batches(images, ResizeSpec(256)))
    monkeypatch.setattr("usb_simis.data.decoding._MIN_IMAGES_FOR_PROCESSES", 16)
    actual, worker_counts = [], []
    for batch in decode_batches(iter(images), ResizeSpec(256)):
        actual.append(batch)
        worker_counts.append(len(multiprocessing.active_children()))
    assert worker_counts == [0, 0, 2, 2, 2, 2, 2, 0, 2, 2, 2]
    assert not multiprocessing.active_children()
    assert sum(bool(error) for batch in actual for error in batch.errors) == 2
    np.testing.assert_equal(actual, expected)


def test_map_in_parallel_stops_workers_when_closed():
    results = map_in_parallel(get_worker_pid, count(), use_processes=True)
    assert next(results) != os.getpid()
    results.close()
    assert not multiprocessing.active_children()


def test_map_in_parallel_raises_if_a_worker_is_killed():
    results = map_in_parallel(get_worker_pid, count(), use_processes=True)
    os.kill(next(results), signal.SIGKILL)
    with pytest.raises(ChildProcessError, match="was killed"):
        list(results)


def test_map_in_parallel_workers_exit_when_the_parent_is_killed():
    context = multiprocessing.get_context("fork")
    ready_event = context.Event()

    def run_parent():
        for _ in map_in_parallel(get_worker_pid, count(), use_processes=True):
            ready_event.set()
            time.sleep(60)

    (parent := context.Process(target=run_parent)).start()
    assert ready_event.wait(30)
    workers = psutil.Process(parent.pid).children()
    parent.kill()
    _, remaining_workers = psutil.wait_procs(workers, timeout=3)
    assert len(workers) == 2
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in remaining_workers)


def test_map_in_parallel_uses_threads_in_a_daemon_process():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(is_mapped_in_current_process)


def is_mapped_in_current_process():
    return list(map_in_parallel(get_worker_pid, [0], use_processes=True)) == [os.getpid()]
