"""A real job queue: its worker hears of each job and runs it through three rotations, and logs no warning."""

import asyncio
import json
import logging
import sys

import procrastinate

announced, finished = asyncio.Queue(), asyncio.Queue()
complaints = []


class Connector(procrastinate.PsycopgConnector):
    """Records the notifications that the worker's own connection gets."""

    async def listen_notify(self, on_notification, channels):
        async def record(*, channel, payload):
            await announced.put(json.loads(payload)["job_id"])
            await on_notification(channel=channel, payload=payload)

        await super().listen_notify(record, channels)


class Complaints(logging.Handler):
    def emit(self, record):
        complaints.append(self.format(record))


app = procrastinate.App(connector=Connector(conninfo=sys.argv[1], min_size=1, max_size=4))


@app.task(name="echo")
async def echo(number):
    await finished.put(number)


async def main():
    logging.getLogger().addHandler(Complaints(logging.WARNING))
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        # The worker forgets a notification that comes during an empty fetch, and only its polling finds that job.
        # So a job that runs proves nothing about notifications, and those are checked by themselves.
        worker = asyncio.create_task(app.run_worker_async(install_signal_handlers=False))
        listeners = "SELECT count(*) AS n FROM pg_stat_activity WHERE application_name = 'leasepool listen'"
        while not (await app.connector.execute_query_one_async(listeners))["n"]:
            await asyncio.sleep(0.05)
        logins, number = set(), 0
        while len(logins) < 4:
            number += 1
            job = await echo.defer_async(number=number)
            assert await asyncio.wait_for(announced.get(), 30) == job
            assert await asyncio.wait_for(finished.get(), 30) == number
            logins.add((await app.connector.execute_query_one_async("SELECT session_user"))["session_user"])
            await asyncio.sleep(0.1)
        assert not complaints, complaints
        worker.cancel()
        await asyncio.gather(worker, return_exceptions=True)


asyncio.run(asyncio.wait_for(main(), 90))
