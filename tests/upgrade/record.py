"""Records what a release stores, by running it on real workers and killing them.

When a release changes the stored format, record it beside the others, from this repository's root:

    git worktree add ../release <its tag or commit>
    python -m tests.upgrade.record ../release 0.2.0

The environment must have that release's dependencies. First add to `shop.py` and `cases.py`
whatever it newly stores. The test finds the new folder by itself, and asks of each fixture only the
cases that it has. Never record an old version again, or edit its files, to make the test pass:
users' databases hold what it wrote.

Each `fixtures/<version>/<database>/` has:

    shop.sql        the saga database
    service.sql     the other service's database, with its barrier
    ledger.jsonl    each request that the provider has had
    broker.jsonl    the messages left in Redis, with their bodies out of base64
    runs.jsonl      what the release itself reported of each run
    events.jsonl    the lifecycle events that it still owed, as it then published them
    moment.txt      when all this was, in seconds since the epoch
"""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from base64 import b64decode
from contextlib import closing, suppress
from pathlib import Path

from tests.support import servers
from tests.support.waiting import until


def main(release, version):
    with tempfile.TemporaryDirectory() as name, servers.Redis() as redis, servers.Postgres() as pg:
        # Only the release's library: its own `tests` would hide these.
        library = Path(name, "library")
        library.mkdir()
        (library / "sagas").symlink_to(Path(release, "sagas").resolve(strict=True))
        sys.path.insert(0, str(library))
        import sagas
        from tests.upgrade.installation import FIXTURES, ROOT, Installation

        assert Path(sagas.__file__).is_relative_to(library)
        for database, postgres in (("postgresql", pg), ("sqlite", None)):
            folder = Path(name, database)
            folder.mkdir()
            with closing(Installation(folder, postgres, redis, (library, ROOT))) as shop:
                play(shop)
                save(shop, FIXTURES / version / database)


def play(shop):
    from tests.upgrade.cases import CASES, KEPT, PRUNED
    from tests.upgrade.provider import ENTRIES

    def as_described(case):
        status = shop.sagas[case.saga].get(case.ref).status()
        states = {name: each.state for name, each in status.steps.items()}
        return (
            shop.provider.has_played(case.ref)
            and status.state == case.state
            and states.items() >= case.steps.items()
        )

    def begin(case):
        shop.provider.script(case.ref, case.script)
        case.before(case.start(shop.sagas), shop.sagas[case.saga])
        with suppress(AssertionError):  # all that are amiss are shown at the end
            until(lambda: shop.provider.has_played(case.ref), timeout=10)
            until(lambda: case.offline or as_described(case), timeout=10)

    def all_are_still():
        """Reports that are on their way would otherwise make each recording different."""
        statuses = [shop.sagas[each.saga].get(each.ref).status() for each in online]
        latest = max(entry.at.timestamp() for each in statuses for entry in each.history)
        return time.time() - latest > 2

    shop.provider.create()
    shop.cli("migrate")
    for name in shop.urls:
        shop.execute(name, ENTRIES)
    shop.start_workers("-P", "threads", "-c", "48")  # each attempt that hangs keeps a thread
    shop.sagas["halted"].pause("credit", reason="the bank is down", by="zoë")
    online = list(PRUNED)
    for case in PRUNED:
        begin(case)
    until(all_are_still)
    shop.cli("prune", "--older-than", "1s")
    for case in KEPT:
        if not case.starts_offline:
            online.append(case)
            begin(case)
    until(all_are_still)
    shop.kill_workers()
    for case in KEPT:
        if case.starts_offline:
            begin(case)
        if case.offline:
            case.offline(shop.sagas[case.saga].get(case.ref), shop.sagas[case.saga])
    amiss = [each for each in CASES.values() if not as_described(each)]
    for case in amiss:
        status = shop.sagas[case.saga].get(case.ref).status()
        print(case.ref, status.state, {name: each.state for name, each in status.steps.items()})
    assert not amiss, "these runs are not as their cases say"


def save(shop, folder):
    import sagas
    from tests.upgrade.cases import CASES, UNANNOUNCED
    from tests.upgrade.installation import ROOT, report

    moment = int(time.time())
    runs = []
    for ref, case in CASES.items():
        runs.append(shop.sagas[case.saga].get(ref))
        if case.saga == "journey":
            try:
                runs.append(shop.sagas["invoicing"].get(ref))
            except sagas.NotFound:
                continue
    files = {
        "runs.jsonl": lines(report(each.status(), moment) for each in runs),
        "ledger.jsonl": lines(shop.provider.entries()),
        "broker.jsonl": lines(messages(shop.redis.client)),
        "shop.sql": dump(shop, "shop"),
        "service.sql": dump(shop, "service"),
        "moment.txt": f"{moment}\n",
    }
    with shop.listening() as events_of:
        shop.start_workers("-P", "solo")
        files["events.jsonl"] = lines(events_of(*UNANNOUNCED))
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        content = content.replace(f"@{socket.gethostname()}", "@host")  # Celery's `origin`
        for local in (str(ROOT), str(shop.folder.parent), "127.0.0.1"):
            assert local not in content, f"{name} names {local}"
        (folder / name).write_text(content, encoding="utf-8")


def lines(items):
    return "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in items)


def messages(client):
    """Oldest first. Redis would give out again those that a dead worker had not acknowledged."""
    found = [(queue, each) for each, _, queue in map(json.loads, client.hvals("unacked"))]
    for queue in sorted(client.scan_iter(_type="list")):
        found += [(queue.decode(), json.loads(each)) for each in client.lrange(queue, 0, -1)[::-1]]
    for queue, message in found:
        yield {"queue": queue, **message, "body": b64decode(message["body"]).decode()}


def dump(shop, name):
    url = shop.urls[name]
    with shop.connect(name) as connection:
        if url.startswith("sqlite"):
            listing = "SELECT name FROM sqlite_master WHERE type = 'table'"
            definitions = connection.execute("SELECT sql FROM sqlite_master WHERE sql NOT NULL")
            schema = [sql for [sql] in definitions]
        else:
            listing = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
            schema = postgres_schema(url)
        statements = [" ".join(each.split()) for each in schema]
        for [table] in sorted(connection.execute(listing).fetchall()):
            rows = connection.execute(f"SELECT * FROM {table}").fetchall()
            values = ",\n".join(f"({','.join(map(literal, row))})" for row in rows)
            statements += [f"INSERT INTO {table} VALUES\n{values}"] if rows else []
    return "".join(f"{each};\n" for each in ("BEGIN", *statements, "COMMIT"))


def postgres_schema(url):
    command = [servers.binary("pg_dump", "postgresql"), "--schema-only", "--no-owner", url]
    output = subprocess.check_output(command, text=True)
    # Comments, psql's own commands and settings that depend on the server's version.
    output = re.sub(r"(?m)^(--|\\|SET |SELECT pg_catalog).*", "", output)
    return [each for each in output.split(";\n") if each.strip()]


def literal(value):
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    assert value is None or isinstance(value, int | float), f"cannot dump a {type(value)} yet"
    return "NULL" if value is None else repr(value)


if __name__ == "__main__":
    main(*sys.argv[1:])
