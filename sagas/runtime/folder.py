"""The embedded broker: a folder for each queue and a file for each message.

Unlike kombu's own filesystem transport, it never shows a file that is half written.
"""

import os
import shutil
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from queue import Empty
from secrets import token_hex
from typing import Any
from urllib.parse import quote

from kombu.transport import TRANSPORT_ALIASES, virtual
from kombu.utils.json import dumps, loads

from sagas.runtime.logs import logger

SCHEME = "folder"


def url_for(folder: Path) -> str:
    TRANSPORT_ALIASES[SCHEME] = f"{__name__}:Transport"
    return f"{SCHEME}://localhost/{quote(str(folder), safe='')}"


class Channel(virtual.Channel):  # type: ignore[misc]
    supports_fanout = True
    do_restore = True

    def __init__(self, connection: Any, **options: Any) -> None:
        super().__init__(connection, **options)
        self._root = Path(connection.client.virtual_host)
        self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._temporary: set[str] = set()

    def _new_queue(self, queue: str, auto_delete: bool = False, **_: Any) -> None:
        if auto_delete:
            self._temporary.add(queue)

    def _queue_bind(self, exchange: str, routing_key: str, pattern: str, queue: str) -> None:
        route = [routing_key or "", pattern or "", queue]
        owner = os.getpid() if queue in self._temporary else None
        self._write(self._binding(exchange, route), [route, owner])

    def get_table(self, exchange: str) -> list[tuple[str, str, str]]:
        table = []
        for path in _files(self._folder("exchanges", exchange)):
            with suppress(FileNotFoundError):
                (routing_key, pattern, queue), owner = loads(path.read_text())
                if owner is None or _is_alive(owner):
                    table.append((routing_key, pattern, queue))
                else:  # or a killed worker's event queue would fill for ever
                    self._delete(queue, exchange, routing_key, pattern)
        return table

    def _delete(
        self, queue: str, exchange: str, key: str, pattern: str, *_: Any, **__: Any
    ) -> None:
        self._binding(exchange, [key or "", pattern or "", queue]).unlink(missing_ok=True)
        shutil.rmtree(self._folder("queues", queue), ignore_errors=True)

    def _put_fanout(self, exchange: str, message: Any, routing_key: str, **_: Any) -> None:
        for *_route, queue in self.get_table(exchange):
            self._put(queue, message)

    def _put(self, queue: str, message: Any, **_: Any) -> None:
        self._write(self._folder("queues", queue) / f"{time.time_ns()}-{token_hex(4)}", message)

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        folder = self._folder("queues", queue)
        for name in sorted(_names(folder)):
            try:
                content = (folder / name).read_bytes()
                (folder / name).unlink()  # of the workers that read it, one succeeds here
                message = loads(content)
                self.Message(message, channel=self)
            except FileNotFoundError:
                continue
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                logger.warning("dropped a malformed message (%s)", type(error).__name__)
                continue
            return message
        raise Empty

    def _size(self, queue: str) -> int:
        return len(_names(self._folder("queues", queue)))

    def _purge(self, queue: str) -> int:
        paths = _files(self._folder("queues", queue))
        for path in paths:
            path.unlink(missing_ok=True)
        return len(paths)

    def _folder(self, kind: str, name: str) -> Path:
        return self._root / kind / f"_{quote(name, safe='')}"

    def _binding(self, exchange: str, route: list[str]) -> Path:
        return self._folder("exchanges", exchange) / sha256(dumps(route).encode()).hexdigest()

    def _write(self, path: Path, content: Any) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._root / f"draft-{token_hex(8)}"
        draft.write_text(dumps(content))
        try:
            draft.rename(path)
        except FileNotFoundError:  # the queue was deleted meanwhile
            draft.unlink(missing_ok=True)


class Transport(virtual.Transport):  # type: ignore[misc]
    Channel = Channel
    driver_type = driver_name = "folder"
    polling_interval = 0.02
    implements = virtual.Transport.implements.extend(
        exchange_type=frozenset(["direct", "topic", "fanout"])
    )


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def _files(folder: Path) -> list[Path]:
    return [folder / name for name in _names(folder)]


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
