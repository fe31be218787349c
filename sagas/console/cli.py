"""The `sagas` command."""

import click

from sagas.console.commands import repairs, runs, serving, upkeep
from sagas.console.commands.shared import Commands


@click.group(cls=Commands)
@click.option("-A", "--app", envvar="CELERY_APP", help="The Celery app, as for `celery -A`.")
@click.version_option(package_name="celery-sagas")
def main(app: str | None) -> None:
    """Start, inspect and repair sagas."""


for module in (runs, repairs, upkeep, serving):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            main.add_command(command)


def hosted() -> click.Group:
    """The same commands inside a framework's own command line, which has loaded the app."""
    return Commands("sagas", commands=main.commands, help=main.help)
