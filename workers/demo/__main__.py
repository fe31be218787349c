import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from workers.demo.processes import Processes


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with TemporaryDirectory() as folder, closing(Processes(Path(folder))) as processes:
        # Never the servers that the environment names. A short lease keeps the takeover short.
        for name in [name for name in os.environ if name.startswith(("CELERY_", "SAGA_"))]:
            del os.environ[name]
        os.environ.update(SHOP_DATA=folder, SAGA_LEASE="3", SAGA_SWEEP_INTERVAL="0.25")
        subprocess.run([sys.executable, "-m", "sagas", "-A", "workers", "migrate"], check=True)

        from workers.demo import scenes  # the shop reads the environment as it is imported

        try:
            scenes.play(processes)
        except TimeoutError as error:
            print(processes.log.read_text(), error, sep="\n", file=sys.stderr)
            return 1
        return 0 if scenes.audit() else 1


sys.exit(main())
