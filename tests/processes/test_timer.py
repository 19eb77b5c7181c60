import asyncio
import time

from npuflow.processes.timer import Timer


def test_a_timer_leaves_out_the_time_in_which_its_process_did_not_run():
    async def main():
        expired = asyncio.Event()
        Timer(0.6, expired.set)
        Timer(0, expired.set).cancel()
        time.sleep(0.7)
        for _ in range(3):
            await asyncio.sleep(0)
        assert not expired.is_set()
        await expired.wait()

    asyncio.run(main())
