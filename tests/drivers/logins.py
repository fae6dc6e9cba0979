"""Tries every login at a pooler, and prints those that get in. It runs in the folder of the socket and certificates."""

import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg

port, users, ways = sys.argv[1], sys.argv[2].split(","), sys.argv[3].split(",")
DATABASES = ["shop", "alias", "postgres", "pgbouncer"]
WAYS = {
    "tcp": {"host": "127.0.0.1", "sslmode": "disable"},
    "tls": {"host": "127.0.0.1", "sslmode": "require"},
    "cert": {"host": "127.0.0.1", "sslmode": "require", "sslcert": "plain.crt", "sslkey": "plain.key"},
    "socket": {"host": os.getcwd()},
}


def attempt(way, user, database, suffix):
    # leasepool lets its own system user into the console under any name.
    if (way, database) == ("socket", "pgbouncer"):
        return None
    login = {"user": user, "password": user + suffix, "dbname": database, "port": port, **WAYS[way]}
    try:
        with psycopg.connect(**login, autocommit=True, connect_timeout=20) as connection:
            if database == "pgbouncer":
                reached = connection.pgconn.exec_(b"SHOW VERSION").ntuples
            else:
                reached = connection.execute("SELECT session_user, current_database()").fetchone()
    except psycopg.Error:
        return None
    return f"{way} {user}{suffix} {database} {reached}"


# PgBouncer keeps a client waiting when the server refuses its login, so many are tried at once.
with ThreadPoolExecutor(32) as threads:
    outcomes = threads.map(lambda login: attempt(*login), itertools.product(ways, users, DATABASES, ["-pw", "-no"]))
    print("\n".join(filter(None, outcomes)))
