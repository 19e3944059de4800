import asyncio
import random

import pytest

from gateway.core.share import FairShare


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


async def test_one_key_leaves_room_and_the_key_that_holds_least_goes_first():
    share, order = FairShare(3), []

    async def take(key):
        await share.take(key)
        order.append(key)

    tasks = [asyncio.create_task(take(key)) for key in "aaaabc"]
    await settle()
    assert (order, share.waiting) == (["a", "a", "b"], 3)
    assert share.is_crowded("a", 4) and not share.is_crowded("c", 4) and not share.is_crowded("d", 4)
    share.give_back("a")
    await settle()
    assert order[3:] == ["c"]
    for task in tasks:
        task.cancel()


def test_what_is_larger_than_the_budget_goes_alone():
    share = FairShare(10)
    assert share.try_take("a", 5) and share.try_take("a", 50, had=5)
    assert not share.try_take("b", 1)


@pytest.mark.parametrize("seed", range(20))
async def test_the_budget_holds_and_nothing_is_lost_whoever_leaves_when(seed):
    rng, share = random.Random(seed), FairShare(20)

    async def use(key, amount, turns):
        await share.take(key, amount)
        try:
            for _ in range(turns):
                assert share.used <= 20
                await asyncio.sleep(0)
        finally:
            share.give_back(key, amount)

    tasks = []
    for _ in range(100):
        tasks.append(asyncio.create_task(use(rng.choice("abc"), rng.randint(1, 20), rng.randint(1, 4))))
        if rng.random() < 0.5:
            rng.choice(tasks).cancel()
        if rng.random() < 0.5:
            await asyncio.sleep(0)
    await asyncio.wait(tasks, timeout=30)
    assert all(task.cancelled() or task.result() is None for task in tasks)
    assert (share.used, share.waiting) == (0, 0)
