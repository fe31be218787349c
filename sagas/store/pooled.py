"""Prepared statements behind a pooler, where each transaction may get another server connection.

The function `sagas_execute` prepares a statement on the connection that it finds itself on, unless
that has it already, and runs it. The pooler sees only an ordinary query, so any kind and version
will do. The planner's settings are the function's own, and end with it.
"""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from sqlalchemy import Float

IS_INSTALLED = "SELECT has_function_privilege(to_regproc('sagas_execute'), 'EXECUTE')"
NOT_CALLABLE = ("42501", "42883")  # it has been revoked or dropped since


class PooledStatement:
    def __init__(self, sql: bytes, kinds: Sequence[Any], cursor: Any) -> None:
        """`kinds` are the types of its parameters. `cursor` has just run it as it is."""
        # The SQL casts other parameters itself. A float beside an integer would be taken for one.
        declared = ", ".join("float8" if isinstance(each, Float) else "unknown" for each in kinds)
        self._sql = f"{f'({declared})' if kinds else ''} AS {sql.decode()}"
        # By its text, since two releases may share a server connection.
        self._name = f"sagas_{sha256(self._sql.encode()).hexdigest()[:32]}"
        types = (cursor.adapters.types[each.type_code].name for each in cursor.description)
        self._columns = ", ".join(f"c{place} {name}" for place, name in enumerate(types))

    def call(self, given: Sequence[Any]) -> tuple[bytes, list[str]]:
        """The query that runs it with these values, and that query's own."""
        texts, arguments = [], []
        for value in given:
            if value is None:
                arguments.append("NULL")
            elif isinstance(value, int | float):
                arguments.append(f"'{value}'")
            else:
                # EXECUTE takes no parameters, and as a literal a payload would reach the log.
                texts.append(value)
                arguments.append(f"current_setting('sagas.text_{len(texts)}')")
        values = [self._name, self._sql, f"({', '.join(arguments)})" if given else "", *texts]
        places = ", ".join(f"${place + 1}" for place in range(len(values)))
        return f"SELECT * FROM sagas_execute({places}) AS found({self._columns})".encode(), values
