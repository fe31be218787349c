from argparse import REMAINDER, ArgumentParser
from contextlib import redirect_stdout
from typing import Any

import click
from django.core.management.base import BaseCommand, CommandError
from django.db import Error

from sagas.console.cli import hosted


class Command(BaseCommand):
    help = "Start, inspect and repair sagas."
    requires_system_checks = ("sagas",)

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("args", nargs=REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        # Django has already acted on these two, wherever they stand. The rest is for click.
        django_options = ArgumentParser(add_help=False, allow_abbrev=False)
        django_options.add_argument("--settings")
        django_options.add_argument("--pythonpath")
        super().run_from_argv([*argv[:2], "--", *django_options.parse_known_args(argv[2:])[1]])

    def handle(self, *args: str, **options: Any) -> None:
        words = list(args[1:] if args[:1] == ("--",) else args)
        try:
            with redirect_stdout(options.get("stdout") or self.stdout._out):
                hosted().main(words, "manage.py sagas", standalone_mode=False)
        except click.ClickException as error:
            raise CommandError(error.format_message(), returncode=error.exit_code) from None
        except Error as error:
            cause = str(error).strip().partition("\n")[0]
            raise CommandError(f"cannot use the database: {cause}") from None
