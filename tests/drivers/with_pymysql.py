"""PyMySQL with its defaults, in which autocommit is off."""

import sys
from urllib.parse import urlsplit

import pymysql

from rounds import through_a_rotation


def value(connection, sql, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters or None)
        return (cursor.fetchone() or [None])[0]


def main(url):
    login = {"host": url.hostname, "port": url.port, "user": url.username, "password": url.password}
    with pymysql.connect(**login, database="orders") as one, pymysql.connect(**login, autocommit=True) as two:
        two.select_db("orders")
        value(two, "CREATE TABLE items (id INT AUTO_INCREMENT PRIMARY KEY, name VARCHAR(30) UNIQUE) CHARSET utf8mb4")
        for turn in through_a_rotation(lambda: value(two, "SELECT CURRENT_USER()")):
            name = f"it's \\ 🦀 {turn}"
            value(one, "INSERT INTO items (name) VALUES (%s)", name)
            assert value(two, "SELECT COUNT(*) FROM items") == turn
            one.commit()
            assert value(one, "SELECT name FROM items WHERE id = LAST_INSERT_ID()") == name
            try:
                value(one, "INSERT INTO items (name) VALUES (%s)", name)
                raise AssertionError("the duplicate went in")
            except pymysql.IntegrityError:
                one.rollback()
            one.ping()


main(urlsplit(sys.argv[1]))
