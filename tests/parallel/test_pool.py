"""The policy for a worker that dies."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.serving import wait_until

from vitpack.errors import CheckpointError
from vitpack.parallel import pool as pool_module
from vitpack.parallel.pool import FatalWork, Pool, WorkerDied


class Mortal:
    def __init__(self):
        self.stopped, self.dead, self.warm, self.broken, self.starts = False, False, False, False, 0
        self.may_start = threading.Event()
        self.may_start.set()

    def cause_of_death(self):
        return "it died" if self.dead or self.stopped else None

    def restart(self):
        self.may_start.wait()
        self.dead, self.warm, self.starts = False, False, self.starts + 1

    def call(self, function, *arguments):
        result = function(self, *arguments)
        if self.dead:
            raise WorkerDied("it died")
        return result


def warm_up(worker):
    if worker.broken:
        raise CheckpointError("the weights are gone")
    worker.warm = True


def shout(worker, words):
    assert worker.warm
    worker.dead = "!" in words
    return "".join(words).upper()


@pytest.fixture
def started(monkeypatch):
    monkeypatch.setattr(pool_module, "_FIRST_DELAY", 0.001)
    monkeypatch.setattr(pool_module, "_POLL_SECONDS", 0.005)
    workers, deaths = [Mortal(), Mortal()], []
    pool = Pool(workers, deaths.append)
    pool.start(warm_up)
    yield pool, workers, deaths
    for worker in workers:
        worker.stopped = True
        worker.may_start.set()


def test_only_the_fatal_part_fails_and_it_holds_up_no_other(started):
    pool, _, deaths = started
    *good, (part, error) = pool.call_batch(shout, list("a!b"))
    assert good == [(["a"], "A"), (["b"], "B")] and part == ["!"] and isinstance(error, FatalWork)
    wait_until(lambda: pool.alive == 2)
    assert len(deaths) == 5
    with pytest.raises(WorkerDied, match="it died"):
        pool.call(shout, "!")


@pytest.mark.parametrize(("kills", "parts"), [(1, ["ab"]), (2, ["a", "b"]), (4, ["a", "b"])])
def test_unrelated_kills_fail_nothing(started, kills, parts):
    remaining = iter(range(kills, 0, -1))

    def unlucky(worker, words):
        worker.dead = "a" in words and bool(next(remaining, 0))
        return "".join(words).upper()

    results = sorted(started[0].call_batch(unlucky, list("ab")))
    assert results == [(list(part), part.upper()) for part in parts]


def test_an_error_costs_no_worker(started):
    pool, _, deaths = started
    for _ in range(3):
        ((_, error),) = pool.call_batch(shout, None)
        assert isinstance(error, TypeError)
    assert (pool.call(shout, "a"), deaths) == ("A", [])


def test_an_idle_death_is_noticed(started):
    pool, workers, deaths = started
    workers[0].dead = True
    wait_until(lambda: workers[0].starts and pool.alive == 2)
    assert deaths == ["it died"] and workers[0].warm


def test_suspect_work_leaves_the_last_worker_to_others(started):
    pool, workers, deaths = started
    for worker in workers:
        worker.may_start.clear()
    with ThreadPoolExecutor() as threads:
        fatal = threads.submit(pool.call, shout, "!")
        wait_until(lambda: deaths)
        assert [pool.call(shout, "a") for _ in range(20)] == ["A"] * 20 and pool.alive == 1
        for worker in workers:
            worker.may_start.set()
        assert isinstance(fatal.exception(), FatalWork)


@pytest.mark.parametrize("end", ["a start", "no start", "a stop"])
def test_calls_wait_while_all_are_restarting(started, monkeypatch, end):
    pool, workers, deaths = started
    for worker in workers:
        worker.may_start.clear()
        worker.dead = True
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(pool.call, shout, "a", tries=1)
        wait_until(lambda: len(deaths) == 2)
        assert not pool.alive and not answer.done()
        if end == "a start":
            workers[1].may_start.set()
            assert answer.result() == "A"
        elif end == "no start":
            monkeypatch.setattr(pool_module, "_OUTAGE_SECONDS", 0)
            assert "none has started again" in str(answer.exception())
        else:
            workers[0].stopped = workers[1].stopped = True
            assert "were stopped" in str(answer.exception())


def test_starts_that_fail_end_in_their_cause_and_are_still_tried(started):
    pool, workers, _ = started
    for worker in workers:
        worker.broken = worker.dead = True
    with pytest.raises(WorkerDied, match=r"every worker died.*the weights are gone"):
        pool.call(shout, "a")
    workers[0].broken = False
    wait_until(lambda: pool.alive)
    assert pool.call(shout, "a") == "A"


def test_the_delay_doubles_up_to_a_limit(monkeypatch):
    worker, delays = Mortal(), []

    def sleep(seconds):
        delays.append(seconds)
        worker.stopped = len(delays) == 9

    clock = SimpleNamespace(sleep=sleep, monotonic=pool_module.time.monotonic)
    monkeypatch.setattr(pool_module, "time", clock)
    Pool([worker], print).start(warm_up)
    worker.broken = worker.dead = True
    wait_until(lambda: worker.stopped)
    assert delays == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]


def test_a_first_start_that_fails_is_raised():
    workers = [Mortal(), Mortal()]
    workers[1].broken = True
    with pytest.raises(CheckpointError, match="weights are gone"):
        Pool(workers, print).start(warm_up)
    workers[0].dead = True
    with pytest.raises(WorkerDied, match="died as it started"):
        Pool(workers[:1], print).start(warm_up)
