"""Django with its defaults, on PyMySQL: `migrate`, and requests that log in, keep a session and write."""

import sys
from urllib.parse import urlsplit

import django
import pymysql
from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import Client
from django.urls import path

from rounds import through_a_rotation

pymysql.install_as_MySQLdb()
url = urlsplit(sys.argv[1])
login = {"USER": url.username, "PASSWORD": url.password, "HOST": url.hostname, "PORT": url.port}
settings.configure(
    ALLOWED_HOSTS=["testserver"],
    DATABASES={"default": {"ENGINE": "django.db.backends.mysql", "NAME": url.path[1:], **login}},
    INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth", "django.contrib.sessions"],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
    ROOT_URLCONF=__name__,
    SECRET_KEY="only for this test",
)
django.setup()
groups, users = (django.apps.apps.get_model("auth", name).objects for name in ("Group", "User"))


def join(request, name):
    with transaction.atomic():
        group, _ = groups.select_for_update().get_or_create(name=name)
        request.user.groups.add(group)
    request.session["last"] = group.pk
    return HttpResponse(request.user.groups.count())


def current_login():
    with connection.cursor() as cursor:
        cursor.execute("SELECT CURRENT_USER()")
        return cursor.fetchone()[0]


urlpatterns = [path("join/<name>", join)]
call_command("migrate", verbosity=0)
user = users.create(username="zoë")
for turn in through_a_rotation(current_login):
    for target in ("zero", "0001"):
        call_command("migrate", "sessions", target, verbosity=0)
    browser = Client()
    browser.force_login(user)
    assert browser.post(f"/join/group-{turn}").content == str(turn + 1).encode()
    assert browser.session["last"] == groups.get(name=f"group-{turn}").pk
    # A server does this at the end of each request.
    if turn % 2:
        connection.close()
