"""asyncpg with its defaults: its statement cache, its pool's reset query, and its retry after a schema change."""

import asyncio
import sys

import asyncpg

from rounds import through_a_rotation


async def work(pool, worker, turn):
    async with pool.acquire() as connection:
        await connection.execute(f"SET app.worker = {worker}")
        async with connection.transaction():
            await connection.copy_records_to_table("asyncpg_items", records=[(turn, "ok")], columns=["n", "mood"])
            rows = [row async for row in connection.cursor("SELECT n FROM asyncpg_items WHERE n = $1", turn)]
            assert rows
        assert await connection.fetchval("SELECT current_setting('app.worker')::int") == worker


async def reshape(admin, turn):
    await admin.execute(f"DROP VIEW IF EXISTS asyncpg_view; CREATE VIEW asyncpg_view AS SELECT 1 AS column_{turn}")
    assert list((await admin.fetchrow("SELECT * FROM asyncpg_view")).keys()) == [f"column_{turn}"]


async def connect(url):
    admin = await asyncpg.connect(url)
    await admin.execute("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE asyncpg_items (n int, mood mood)")
    return admin, await asyncpg.create_pool(url)


async def one_turn(admin, pool, turn):
    await asyncio.gather(reshape(admin, turn), *(work(pool, worker, turn) for worker in range(6)))


with asyncio.Runner() as runner:
    admin, pool = runner.run(connect(sys.argv[1]))
    for turn in through_a_rotation(lambda: runner.run(admin.fetchval("SELECT session_user"))):
        runner.run(one_turn(admin, pool, turn))
    assert runner.run(admin.fetchval("SELECT count(*) FROM asyncpg_items")) == 6 * (turn + 1)
