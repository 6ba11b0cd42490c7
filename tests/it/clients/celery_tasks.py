"""Celery, with the server as its broker and its result backend."""

import sys

from celery import Celery, chord
from celery.contrib.testing.worker import start_worker

url = f"redis://127.0.0.1:{sys.argv[1]}"
app = Celery("suite", broker=f"{url}/0", backend=f"{url}/1")


@app.task
def add(a, b):
    return a + b


@app.task
def total(numbers):
    return sum(numbers)


@app.task(bind=True)
def flaky(task):
    if task.request.retries < 2:
        raise task.retry(countdown=0)
    return task.request.retries


@app.task
def broken():
    raise ValueError("as planned")


queued_early = add.apply_async((1, 1), priority=5)
with start_worker(app, perform_ping_check=False, shutdown_timeout=60):
    assert queued_early.get(timeout=60) == 2
    assert (add.s(1, 2) | add.s(4)).delay().get(timeout=60) == 7
    assert chord(add.s(n, n) for n in range(20))(total.s()).get(timeout=60) == 380
    assert flaky.delay().get(timeout=60) == 2
    assert isinstance(broken.delay().get(timeout=60, propagate=False), ValueError)
    assert app.control.ping(timeout=60, limit=1)
print("finished")
