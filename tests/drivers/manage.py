"""A Django project in one file. `manage.py test manage` makes, copies and drops its databases through leasepool."""

import os
import sys

import django
from django.conf import settings
from django.core.management import execute_from_command_line
from django.db import connection
from django.test import TestCase, TransactionTestCase

if not settings.configured:
    database = {"NAME": "shop", "USER": "app", "HOST": "127.0.0.1", "PORT": os.environ["PORT"]}
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}},
        INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth"],
    )
    django.setup()
groups = django.apps.apps.get_model("auth", "Group").objects


class InTransaction(TestCase):
    def test_starts_empty(self):
        groups.create(name="only")
        self.assertEqual(groups.count(), 1)


class Committing(TransactionTestCase):
    def test_runs_in_a_copy(self):
        with connection.cursor() as cursor:
            cursor.execute("SELECT current_database()")
            self.assertRegex(cursor.fetchone()[0], r"^test_shop_\d$")


if __name__ == "__main__":
    execute_from_command_line(sys.argv)
