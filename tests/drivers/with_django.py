"""Django with its defaults: `migrate`, and `iterator()`, which holds a server-side cursor outside a transaction."""

import sys
from urllib.parse import urlsplit

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection

from rounds import through_a_rotation

url = urlsplit(sys.argv[1])
database = {"NAME": url.path[1:], "USER": url.username, "HOST": url.hostname, "PORT": url.port}
settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}},
    INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth", "django.contrib.sessions"],
    TIME_ZONE="Asia/Tokyo",
    USE_TZ=False,
)
django.setup()
groups = django.apps.apps.get_model("auth", "Group").objects


def value(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


call_command("migrate", verbosity=0)
for turn in through_a_rotation(lambda: value("SELECT session_user")):
    call_command("migrate", "sessions", "zero" if turn % 2 else "0001", verbosity=0)
    groups.create(name=f"group {turn}")
    assert sum(1 for _ in groups.iterator(chunk_size=3)) == turn + 1
    assert value("SHOW timezone") == "Asia/Tokyo"
