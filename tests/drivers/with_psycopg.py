"""psycopg 3 with its defaults: automatic preparing, pipelines, COPY, server-side cursors, LISTEN."""

import sys

import psycopg

from rounds import through_a_rotation


def main(url):
    with psycopg.connect(url) as one, psycopg.connect(url, autocommit=True) as two:
        one.execute("CREATE TABLE psycopg_items (n int PRIMARY KEY)")
        one.execute("SELECT set_config('app.tenant', %s, false)", ["one"])
        one.commit()
        two.execute("SET app.tenant = 'two'")
        for turn in through_a_rotation(lambda: two.execute("SELECT session_user").fetchone()[0]):
            base = turn * 10
            with one.pipeline():
                one.cursor().executemany("INSERT INTO psycopg_items VALUES (%s)", [[base], [base + 1]])
            with one.cursor().copy("COPY psycopg_items FROM STDIN") as copy:
                copy.write_row([base + 2])
            one.commit()
            try:
                one.execute("INSERT INTO psycopg_items VALUES (%s)", [base])
                raise AssertionError("the duplicate went in")
            except psycopg.errors.UniqueViolation:
                one.rollback()
            with one.cursor("named") as cursor:
                cursor.execute("SELECT n FROM psycopg_items WHERE n >= %s ORDER BY n", [base])
                assert cursor.fetchall() == [(base,), (base + 1,), (base + 2,)]
            for connection, tenant in ((one, "one"), (two, "two")):
                assert connection.execute("SELECT current_setting(%s)", ["app.tenant"]).fetchone() == (tenant,)
            one.commit()
            two.execute("LISTEN news")
            one.execute("SELECT pg_notify('news', %s)", [str(turn)])
            one.commit()
            assert next(two.notifies(timeout=30, stop_after=1)).payload == str(turn)
            two.execute("UNLISTEN news")


main(sys.argv[1])
