import os
import signal
import subprocess
import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from cryptography.fernet import Fernet

from workers.demo.processes import Processes
from workers.demo.scenes import Play
from workers.demo.styles import STYLES


@click.command()
@click.argument("name", metavar="[STYLE]", type=click.Choice(list(STYLES)), default="local")
def main(name: str) -> None:
    style = STYLES[name]
    click.secho(f"Style: {name} ({style.about})", bold=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with TemporaryDirectory() as folder, closing(Processes(Path(folder))) as processes:
        # Never the servers that the environment names. A short lease keeps the takeover short.
        for variable in [each for each in os.environ if each.startswith(("CELERY_", "SAGA_"))]:
            del os.environ[variable]
        os.environ.update(SHOP_DATA=folder, SAGA_LEASE="3", SAGA_SWEEP_INTERVAL="0.25")
        os.environ.update(SAGA_PAYMENT_KEYS=Fernet.generate_key().decode())
        import_module(
            "workers.celery" if name == "local" else style.app
        )  # it reads the environment
        subprocess.run([sys.executable, "-m", "sagas", "-A", style.app, "migrate"], check=True)
        play = Play(style, import_module(style.saga).order, processes)
        try:
            play.perform()
        except TimeoutError as error:
            sys.exit(f"{processes.log.read_text()}\n{error}")
        sys.exit(0 if play.audit() else 1)


main()
