"""For the far end of an operation: another service's handlers, and answers that come later."""

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any, Unpack
from uuid import UUID

from celery import current_app

from sagas.api.connections import awaited, joined
from sagas.core import errors
from sagas.core.errors import DefinitionError, NotFound
from sagas.core.events import Answer
from sagas.core.run import RunState
from sagas.definition.calls import clipped, stated
from sagas.definition.codec import Codec, ValueSettings
from sagas.definition.names import checked_name
from sagas.definition.options import MeaningOptions
from sagas.definition.outcomes import Again, Done, NotDone, Rejected, TryAgain, Unknown
from sagas.definition.participants import Participant, sendable
from sagas.definition.secrets import Keyring
from sagas.definition.steps import F
from sagas.runtime import registry, replying
from sagas.runtime.celery import service
from sagas.runtime.framework import framework_of
from sagas.runtime.remote.barrier import BaseBarrier
from sagas.runtime.remote.client import RpcClient
from sagas.runtime.remote.envelopes import ReplyRequest, Said
from sagas.runtime.settings import read_services

if TYPE_CHECKING:
    from sagas.api.connections import AsyncJoinable, Joinable

Outcome = Done[Any] | Again | NotDone | Rejected | TryAgain | Unknown


def participant(
    name: str, *, barrier: BaseBarrier | None = None, **options: Unpack[MeaningOptions]
) -> Callable[[F], F]:
    """Declares the handler of a command that a saga names with `remote=`."""
    if callable(name):
        raise DefinitionError('give the command\'s name: @sagas.participant("service.command")')
    if barrier is not None and not isinstance(barrier, BaseBarrier):
        raise DefinitionError(f"{name}: barrier must be a Barrier, not {barrier!r}")

    def declare(function: F) -> F:
        handler, earlier = Participant(name, function, options), service.served.get(name)
        if earlier and earlier.participant.origin != handler.origin:
            raise DefinitionError(f"{name} already has the handler {earlier.participant.origin}")
        service.register(service.Served(handler, barrier), registry.framework)
        return function

    return declare


def reply(
    key: str | UUID,
    outcome: Outcome,
    *,
    id: object = None,
    connection: "Joinable | None" = None,
    saga: str | None = None,
) -> bool:
    """Settles the operation that has this idempotency key. Returns false for a repeat.

    `id` is the sender's id for this message. A service without the saga database names the `saga`.
    """
    given = "" if id is None else clipped(str(id))
    if saga is not None and not registry.defines(saga):
        if connection is not None:
            raise errors.ConfigurationError(
                f"the saga {saga} is not defined in this process, so the reply goes through the "
                "broker and cannot join a transaction; import the saga, or leave out connection="
            )
        return _reply_through_broker(checked_name("saga", saga), _canonical(key), outcome, given)
    return _reply(key, outcome, given, connection, as_json=False)


async def reply_async(
    key: str | UUID,
    outcome: Outcome,
    *,
    id: object = None,
    connection: "AsyncJoinable | None" = None,
    saga: str | None = None,
) -> bool:
    """`reply` without blocking the event loop."""

    def send(on: Any) -> bool:
        return reply(key, outcome, id=id, connection=on, saga=saga)

    if saga is not None and not registry.defines(saga):  # then there may be no engine
        return await registry.framework().in_thread(lambda: send(connection))
    return await awaited(registry.current(), connection, send)


def reply_as_json(key: str, outcome: Outcome, id: str) -> bool:
    return _reply(key, outcome, clipped(id), None, as_json=True)


def _reply(key: object, outcome: Outcome, id: str, connection: object, as_json: bool) -> bool:
    engine = registry.current()
    framework, storage = framework_of(engine), engine.settings.storage

    def answer(run: RunState, name: str) -> Answer:
        _, known = engine.names(run, name)
        return stated(
            outcome,
            lambda value: engine.definition(run, known).done(known, value, storage, as_json),
            storage,
        )

    unit = framework.unit(engine) if connection is None else joined(engine, connection, "reply")
    return replying.reply(unit, _canonical(key), id, answer)


def _canonical(key: object) -> str:
    try:
        return str(UUID(str(key).strip()))
    except ValueError:
        raise NotFound("that is not an idempotency key, which is a UUID") from None


def _reply_through_broker(saga: str, key: str, outcome: Outcome, id: str) -> bool:
    app = registry.installed_app() or current_app._get_current_object()
    storage = ValueSettings(Keyring(()), read_services(app).max_bytes)

    def done(value: object) -> Answer:
        codec = Codec(type(value), "the result")
        if codec.holds_secrets:
            raise errors.InvalidInput("a reply through the broker cannot hold a secret")
        return sendable(codec, value, storage)

    request = ReplyRequest(key=key, id=id, said=Said.of(stated(outcome, done, storage)))
    with closing(RpcClient(app)) as client:
        response = client.ask(saga, request)
    if response.error:
        kind, message = response.error
        known = {each.__name__: each for each in (NotFound, errors.InvalidInput)}
        raise known.get(kind, errors.Refused)(message)
    return response.changed
