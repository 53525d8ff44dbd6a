"""The policy for a worker that dies."""

import pytest

from vitpack.parallel.pool import Pool, WorkerDied


class Mortal:
    alive = True

    def call(self, function):
        self.alive = self.alive and function()
        if not self.alive:
            raise WorkerDied("it died")
        return "done"


def test_work_that_kills_costs_two_workers():
    deaths = []
    pool = Pool([Mortal() for _ in range(5)], deaths.append)
    with pytest.raises(WorkerDied, match="keep dying"):
        pool.call(lambda: False)
    assert (pool.alive, len(deaths), pool.call(lambda: True)) == (3, 2, "done")


def test_workers_that_died_idle_are_not_held_against_the_work():
    workers, deaths = [Mortal() for _ in range(4)], []
    for worker in workers[:3]:
        worker.alive = False
    pool = Pool(workers, deaths.append)
    assert (pool.call(lambda: True), len(deaths)) == ("done", 3)
    workers[3].alive = False
    with pytest.raises(WorkerDied, match="every replica died"):
        pool.call(lambda: True)
