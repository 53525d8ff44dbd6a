import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vitpack.engine import Embed
from vitpack.server.cache import Cache, Result
from vitpack.server.scheduler import Job, Lane, Scheduler

IMAGES, TEXTS = Lane(0, Embed(), "image"), Lane(0, Embed(), "text")


def test_a_newcomer_is_in_the_next_batch():
    scheduler = Scheduler()
    for n in range(1000):
        scheduler.put(IMAGES, Job(n, 10, "large"))
    scheduler.take(40)
    scheduler.put(TEXTS, Job("query", 5, "text"))
    scheduler.put(IMAGES, Job("one", 10, "small"))
    assert [job.item for job in scheduler.take(40)[1]] == ["query"]
    assert [job.item for job in scheduler.take(40)[1]] == [4, "one", 5, 6]


def test_texts_keep_their_turn_for_one_budget():
    scheduler, lanes = Scheduler(), []
    for n in range(100):
        scheduler.put(IMAGES, Job(n, 10, "large"))
    scheduler.take(40)
    for n in range(6):
        scheduler.put(TEXTS, Job(n, 10, n))
        lanes.append(scheduler.take(40)[0])
    assert lanes == [TEXTS] * 4 + [IMAGES, TEXTS]


@given(
    st.lists(
        st.tuples(
            st.sampled_from([IMAGES, TEXTS]), st.integers(1, 30), st.integers(0, 3), st.booleans()
        )
    )
)
def test_every_wanted_job_runs_once_within_the_budget(entries):
    scheduler, wanted = Scheduler(), {}
    for number, (lane, cost, owner, gone) in enumerate(entries):
        scheduler.put(lane, job := Job(number, cost, owner))
        job.future.cancel() if gone else wanted.update({number: lane})
    while wanted:
        lane, batch = scheduler.take(25)
        assert len(batch) == 1 or sum(job.cost for job in batch) <= 25
        assert all(wanted.pop(job.item) == lane for job in batch)


def test_the_cache_is_bounded_and_shares_work():
    computed = []

    async def get(cache, key):
        async def compute():
            await asyncio.sleep(0.01)
            computed.append(key)
            return Result(np.zeros(1000), 1)

        return await cache.get(key, compute)

    async def scenario():
        cache = Cache(20_000, lambda: None)
        leaves, stays, abandoned = (asyncio.ensure_future(get(cache, key)) for key in "aaz")
        await asyncio.sleep(0)
        leaves.cancel()
        abandoned.cancel()
        await stays
        for key in "bacab":
            await get(cache, key)

    asyncio.run(scenario())
    assert computed == list("abcb")


@pytest.mark.parametrize(("most_bytes", "hits"), [(0, 0), (8499, 0), (8500, 1)])
def test_a_result_too_large_for_the_cache_is_still_given(most_bytes, hits):
    result, counted = Result(np.zeros(1000), 1), []
    cache = Cache(most_bytes, lambda: counted.append(1))
    for _ in range(2):
        assert asyncio.run(cache.get("a", lambda: asyncio.sleep(0, result))) is result
    assert len(counted) == hits
