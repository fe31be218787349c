"""A service's slot works through a list of commands: it claims, calls the handler, and reports.

Rounds are as in the executor. Quick idempotent commands are claimed together, and any other only
when its handler can begin at once. Reports ride with the next round's claims. A command that would
wait for long is handed back, and the saga sends it again for another slot.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from secrets import token_hex
from statistics import median_high
from threading import Lock, Thread
from time import monotonic

from sagas.core.events import Answer, Outcome, ReconcileResult
from sagas.runtime import journal
from sagas.runtime.executor import BYTES_PER_SECOND, MAX_JOURNALED, ROUND_SECONDS, TOO_LONG, TURN
from sagas.runtime.logs import logger
from sagas.runtime.remote.client import RpcClient
from sagas.runtime.remote.envelopes import (
    MAX_LIST,
    Address,
    ClaimRequest,
    Command,
    Grant,
    ReportRequest,
    Said,
    parse,
)
from sagas.store.watchdog import clear_timer, set_timer

Perform = Callable[[Command, Grant, float], Answer]  # with its deadline, on the monotonic clock

RECOVERY_PATIENCE = 3600  # seconds without the broker, for which a journal is kept
_NOT_BEGUN = Answer(Outcome.HANDED_BACK)
_SILENT = "no worker of its saga answered through the broker"
# The latest, by participant. Their median counts, or one hiccup would break up every list.
_durations: dict[str, deque[float]] = defaultdict(partial(deque, maxlen=5))


@dataclass
class _Item:
    command: Command
    token: str = field(default_factory=partial(token_hex, 8))
    is_ahead: bool = False
    filed_as: str = ""  # in the journal

    def report(self, answer: Answer, key: int = 0) -> ReportRequest:
        return _report(self.command.address, self.token, answer, key)


class Worklist:
    """Its commands are of one task."""

    def __init__(
        self,
        client: RpcClient,
        participant: str,
        commands: Sequence[Command],
        guarded: bool,
        journals: Path | None,
        only_one: bool,
    ) -> None:
        self._client, self._guarded, self._only_one = client, guarded, only_one
        self._saga = commands[0].address.saga
        self._durations, self._journal = _durations[participant], journal.Journal(journals)
        self._lock = Lock()  # for the next four, which a helper thread may take away
        self._waiting = deque(map(_Item, commands))
        self._granted: deque[tuple[_Item, Grant]] = deque()
        self._running: _Item | None = None
        self._reports: list[ReportRequest] = []  # that have no receipt
        self._helper: Thread | None = None
        self._began = self._report_by = monotonic()

    def work(self, perform: Perform) -> None:
        if len(self._waiting) > 1:
            for item in self._waiting:
                item.filed_as = item.command.address.model_dump_json()
            self._journal.restart((item.filed_as, item.token) for item in self._waiting)
        try:
            while items := self._next_round():
                asked_at = monotonic()
                if not self._claim(items):
                    break
                self._perform(perform, asked_at)
        finally:
            try:
                self._hand_back_all()
                self._report(self._reports)
            finally:
                self._journal.close({})

    def _room(self, rounds: int = 1) -> int:
        """How many handlers fit in so many rounds, or 0 if none has run in this process."""
        if self._only_one or not self._durations:
            return int(self._only_one)
        fitting = rounds * ROUND_SECONDS / max(median_high(self._durations), 1e-6)
        return max(1, min(MAX_LIST, int(fitting)))

    def _next_round(self) -> list[_Item]:
        waiting, room = self._waiting, self._room(rounds=2)
        if monotonic() - self._began > TURN:  # the message's time limit has no room for more
            return []
        while room and len(waiting) > room:
            self._reports.append(waiting.pop().report(_NOT_BEGUN))
        items = [waiting.popleft()] if waiting else []
        # Without a journal, a crash would leave a whole round unknown.
        if room and self._journal.in_use:
            while waiting and items[0].command.ahead and waiting[0].command.ahead:
                items.append(waiting.popleft())
                items[0].is_ahead = items[-1].is_ahead = True
        return items

    def _claim(self, items: list[_Item]) -> bool:
        """Returns whether the saga's workers have answered."""
        claims, reports = [self._request(each, each.is_ahead) for each in items], self._reports
        responses = self._client.ask_all(self._saga, claims, reports, self._room())
        self._reports = [each for each, got in zip(reports, responses, strict=False) if not got]
        if None in (answers := responses[len(reports) :]):
            to, late = items[0].command.address, [*items, *self._waiting]
            logger.warning("run=%s step=%s is left for later: %s", to.run_id, to.operation, _SILENT)
            self._waiting.clear()
            self._client.tell(self._saga, [each.report(_NOT_BEGUN) for each in late])
            return False
        for item, response in zip(items, answers, strict=True):
            if response and response.grant:
                self._granted.append((item, response.grant))
        return True

    def _request(self, item: _Item, ahead: bool) -> ClaimRequest:
        to, sent_at = item.command.address, item.command.sent_at
        return ClaimRequest(
            address=to, token=item.token, guarded=self._guarded, sent_at=sent_at, ahead=ahead
        )

    def _perform(self, perform: Perform, asked_at: float) -> None:
        set_timer(self, TOO_LONG, self._on_slow_handler)
        try:
            for item, grant in iter(self._next_granted, None):
                # Counted from before the claim, on this machine's own clock, so it errs early.
                deadline, began = asked_at + grant.seconds, monotonic()
                self._report_by = max(self._report_by, deadline)
                self._journal.entered(item.filed_as, item.token)
                answer = perform(item.command, grant, deadline)
                size = len(answer.value or "")
                self._durations.append(monotonic() - began + size / BYTES_PER_SECOND)
                if self._journal.in_use and size < MAX_JOURNALED:
                    operation = item.command.address.operation
                    end = ReconcileResult(operation, item.token, grant.key, answer)  # has the key
                    self._journal.ended(item.filed_as, end)
                report = item.report(answer, grant.key)
                with self._lock:
                    self._reports.append(report)
        finally:
            clear_timer(self)
            with self._lock:
                helper, self._helper, self._running = self._helper, None, None
            if helper:
                helper.join()

    def _next_granted(self) -> tuple[_Item, Grant] | None:
        with self._lock:
            following = self._granted.popleft() if self._granted else None
            self._running = following[0] if following else None
        return following

    def _on_slow_handler(self) -> None:
        """Called by the watchdog, while a handler that was expected to be quick holds the slot."""
        with self._lock:
            if (running := self._running) and not self._helper:
                self._hand_back_all()
                reports, self._reports = self._reports, []
                # A claim that was made ahead would soon lapse.
                renewal = [self._request(running, ahead=False)] if running.is_ahead else []
                if reports or renewal:
                    send = partial(self._report, reports, renewal, room=1)
                    self._helper = Thread(target=send, daemon=True)
                    self._helper.start()

    def _hand_back_all(self) -> None:
        unbegun = [*(item for item, _ in self._granted), *self._waiting]
        self._reports += [each.report(_NOT_BEGUN) for each in unbegun]
        self._granted.clear()
        self._waiting.clear()

    def _report(
        self, reports: list[ReportRequest], claims: Iterable[ClaimRequest] = (), room: int = 0
    ) -> None:
        bodies: list[ReportRequest | ClaimRequest] = [*reports, *claims]
        patience = self._report_by - monotonic()
        _deliver(self._client, self._saga, bodies, room or self._room(), patience)


def recover(client: RpcClient, folder: Path) -> None:
    """Reports for slots that died with a list: what they answered, and what they never began."""

    def report(found: Mapping[str, journal.Unstored]) -> None:
        reports = []
        for filed_as, unstored in found.items():
            to = parse(Address, filed_as)
            reports += [_report(to, token, _NOT_BEGUN) for token in unstored.tokens]
            for end in unstored.endings:
                assert isinstance(end, ReconcileResult)
                reports.append(_report(to, end.token, end.answer, end.key))
        if reports:
            _deliver(client, reports[0].address.saga, reports, 0, RECOVERY_PATIENCE)

    journal.drain(folder, report)


def _report(to: Address, token: str, answer: Answer, key: int = 0) -> ReportRequest:
    return ReportRequest(address=to, token=token, key=key, said=Said.of(answer))


def _deliver(
    client: RpcClient,
    saga: str,
    bodies: Sequence[ReportRequest | ClaimRequest],
    room: int,
    without_broker: float,
) -> None:
    responses = client.ask_all(saga, bodies, room=room, without_broker=without_broker)
    for each, response in zip(bodies, responses, strict=True):
        if response is None:
            to = each.address
            logger.warning("run=%s step=%s could not report: %s", to.run_id, to.operation, _SILENT)
