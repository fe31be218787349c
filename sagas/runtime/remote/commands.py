"""Fills in a command as it leaves the outbox, which holds only its ids."""

from collections.abc import Sequence
from dataclasses import replace
from secrets import token_hex
from typing import TYPE_CHECKING

from sagas.core.decide import decide, ending, held
from sagas.core.events import Answer, Effects, Message, Outcome, Take
from sagas.core.state import RunState
from sagas.definition.arguments import Arguments
from sagas.definition.calls import describe
from sagas.runtime.links import Committed
from sagas.runtime.remote.envelopes import Address, Command
from sagas.store.reads import Snapshot

if TYPE_CHECKING:
    from sagas.runtime.engine import Engine


def compose(engine: "Engine", messages: Sequence[Message]) -> dict[str, str]:
    """By message id. One is left out if this process lacks its stub, or it cannot be bound."""
    known = [
        each for each in messages if engine.has_handler(each.saga, each.operation, each.lookup)
    ]
    runs = {each.run.id: each for each in engine.store.reads.load([m.run_id for m in known])}
    commands = {}
    for message in known:
        try:
            commands[message.id] = command_for(
                engine, runs[message.run_id], message
            ).model_dump_json()
        except Exception as error:
            _park(engine, message, describe(error))
    return commands


def command_for(engine: "Engine", snapshot: Snapshot, message: Message) -> Command:
    saga, own = engine.sagas[message.saga], engine.settings.storage.keyring
    arguments = Arguments(saga, snapshot.run, snapshot.input, message.operation, message.lookup)
    service = engine.settings.services.storage_for(message.remote).keyring
    address = Address(**{name: getattr(message, name) for name in Address.model_fields})
    return Command(address=address, data=own.pass_on(arguments.json(), service))


def _park(engine: "Engine", message: Message, reason: str) -> None:
    take = Take(message.operation, message.lookup, message.number, token_hex(8), 0, guarded=True)

    def decision(run: RunState, now: float) -> tuple[RunState, Effects]:
        run, effects = decide(run, take, now)
        if found := held(run, take.token):
            run, parked = decide(run, ending(*found, Answer(Outcome.UNBOUND, reason)), now)
            effects = replace(effects.then(parked), claims=None)  # no pause or limit applies
        return run, effects

    snapshot, effects = engine.commit(message.run_id, decision)
    engine.announce([Committed.of(snapshot, effects)])
