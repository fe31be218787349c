"""This project's manage.py: `python -m examples.django_shop migrate`."""

from django.core.management import execute_from_command_line

execute_from_command_line()
