"""Keeps the application's Alembic from offering to drop our tables, which its models lack."""

from functools import cache
from typing import Any

from sagas.store import barrier, schema
from sagas.store.tables import metadata

_OURS = {*metadata.tables, schema.VERSION_TABLE, barrier.table.name}


@cache
def hide_our_tables() -> None:
    """As a comparator, so that `include_name` and `include_object` stay the application's."""
    from alembic.autogenerate import comparators
    from alembic.util import DispatchPriority

    comparators.dispatch_for("schema", priority=DispatchPriority.FIRST)(_add_filter)


def _add_filter(context: Any, *_: object) -> Any:
    from alembic.util import PriorityDispatchResult

    hidden = _OURS - {table.name for table in context.sorted_tables}
    included = context.run_name_filters
    context.run_name_filters = lambda name, kind, parents: (
        not (kind == "table" and name in hidden) and included(name, kind, parents)
    )
    return PriorityDispatchResult.CONTINUE
