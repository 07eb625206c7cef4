import asyncio

from dsh_egress.turns import SLICE, Turn


def test_many_large_slices_never_share_a_turn_of_the_loop():
    async def main():
        done, most = 0, 0

        async def large():
            nonlocal done
            turn = Turn()
            for _ in range(3):
                await turn.before(SLICE)
                done += 1

        tasks = [asyncio.create_task(large()) for _ in range(20)]
        while not all(task.done() for task in tasks):
            before = done
            await asyncio.sleep(0)
            most = max(most, done - before)
        return done, most

    assert asyncio.run(main()) == asyncio.run(main()) == (60, 1)


def test_a_cancelled_stream_gives_up_its_place():
    async def main():
        tasks = [asyncio.create_task(Turn().before(SLICE)) for _ in range(3)]
        await asyncio.sleep(0)
        tasks[0].cancel()
        tasks[1].cancel()
        await asyncio.wait(tasks, timeout=5)
        return [task.done() and not task.cancelled() for task in tasks]

    assert asyncio.run(main()) == [False, False, True]
