import os
import signal
import subprocess
import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from workers.demo import scenes
from workers.demo.processes import Processes


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with TemporaryDirectory() as folder, closing(Processes(Path(folder))) as processes:
        # Never the servers that the environment names. A short lease keeps the takeover short.
        for name in [name for name in os.environ if name.startswith(("CELERY_", "SAGA_"))]:
            del os.environ[name]
        os.environ.update(SHOP_DATA=folder, SAGA_LEASE="3", SAGA_SWEEP_INTERVAL="0.25")
        import_module("workers.celery")  # only now, as it reads the environment
        subprocess.run([sys.executable, "-m", "sagas", "-A", "workers", "migrate"], check=True)
        try:
            scenes.play(processes)
        except TimeoutError as error:
            print(processes.log.read_text(), error, sep="\n", file=sys.stderr)
            return 1
        return 0 if scenes.audit() else 1


sys.exit(main())
