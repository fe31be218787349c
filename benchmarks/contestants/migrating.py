"""The seconds that migrating from 0.1.0 takes, with copies of the runs of its upgrade fixture."""

import json
import timeit
from pathlib import Path

import psycopg

from benchmarks.contestants import given
from benchmarks.contestants.with_sagas import engine
from tests.upgrade.installation import FIXTURES

FINISHED = """SELECT id FROM sagas_runs r WHERE state = 'completed'
    AND (SELECT count(*) FROM sagas_operations WHERE run_id = r.id) = 4 LIMIT 1"""
WAITING = "SELECT split_part(id, ':', 1) FROM sagas_messages WHERE queue = 'celery' LIMIT 1"
COLUMNS = "SELECT column_name FROM information_schema.columns WHERE table_name = %s"
OWNERS = {"runs": "id", "operations": "run_id", "history": "run_id", "messages": "id"}


def copy(connection, query, first, last):
    [run] = connection.execute(query).fetchone()
    new_id = "lpad(to_hex(n), 8, '0') || '-0000-7000-8000-000000000000'"
    for table, owner in OWNERS.items():
        names = [name for (name,) in connection.execute(COLUMNS, [f"sagas_{table}"])]
        changed = {owner: f"replace({owner}, '{run}', {new_id})", "key": "md5(n::text)"}
        connection.execute(
            f"INSERT INTO sagas_{table} ({', '.join(names)}) "
            f"SELECT {', '.join(changed.get(name, name) for name in names)} "
            f"FROM generate_series({first}, {last}) n, "
            f"(SELECT * FROM sagas_{table} WHERE {owner} ^@ '{run}' OFFSET 0) t"
        )


with psycopg.connect(given.database, autocommit=True) as connection:
    connection.execute(Path(FIXTURES, "0.1.0/postgresql/shop.sql").read_bytes())
    connection.execute("RESET search_path")
    copy(connection, WAITING, 1, given.runs)
    copy(connection, FINISHED, given.runs + 1, given.stored)
    connection.execute("VACUUM ANALYZE"), connection.execute("CHECKPOINT")
print(json.dumps({"value": timeit.timeit(engine.migrate, number=1)}))
