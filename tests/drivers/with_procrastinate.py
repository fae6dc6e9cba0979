"""A real job queue: its worker listens, polls and runs jobs through three rotations, and logs no warning."""

import asyncio
import logging
import sys

import procrastinate

app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=sys.argv[1], min_size=1, max_size=4))
finished = asyncio.Queue()
complaints = []


class Complaints(logging.Handler):
    def emit(self, record):
        complaints.append(self.format(record))


@app.task(name="echo")
async def echo(number):
    await finished.put(number)


async def main():
    logging.getLogger().addHandler(Complaints(logging.WARNING))
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        # The worker polls too rarely to matter, so only a notification can start a job.
        options = {"fetch_job_polling_interval": 600, "install_signal_handlers": False}
        worker = asyncio.create_task(app.run_worker_async(**options))
        listeners = "SELECT count(*) AS n FROM pg_stat_activity WHERE application_name = 'leasepool listen'"
        while not (await app.connector.execute_query_one_async(listeners))["n"]:
            await asyncio.sleep(0.05)
        logins, number = set(), 0
        while len(logins) < 4:
            number += 1
            await echo.defer_async(number=number)
            assert await asyncio.wait_for(finished.get(), 30) == number
            logins.add((await app.connector.execute_query_one_async("SELECT session_user"))["session_user"])
            await asyncio.sleep(0.1)
        assert not complaints, complaints
        worker.cancel()
        await asyncio.gather(worker, return_exceptions=True)


asyncio.run(asyncio.wait_for(main(), 90))
