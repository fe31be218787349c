"""Wakes the callers of `wait` in this process when their runs come to rest.

One thread listens, marks the runs, and looks at them all now and then in case a notification was
lost. At first it only polls for a run, together with the others, since a mark is a write and most
runs end soon. Until it has a run covered, and wherever it cannot listen, that run's waiters poll.
"""

import os
import selectors
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from threading import Lock, Thread
from time import monotonic, sleep

from sagas.runtime.logs import logger
from sagas.runtime.threads import PerProcess
from sagas.store.awaited import Notifications
from sagas.store.failures import describe_error
from sagas.store.reads import Snapshot
from sagas.store.store import Store

Wake = Callable[[Snapshot | None], object]

POLLING_SPELL = 0.1  # seconds, in which a quick run ends and so is never marked
POLL_EVERY = 0.003
LOOK_EVERY = 2
MARK_AGAIN_AFTER = 0.25  # a run that was locked
LINGER = 10  # without waiters, before the connection is closed
LISTEN_AGAIN_AFTER = 2
ASK_AGAIN_AFTER = 60  # whether listening can work


class Notifier:
    def __init__(self, store: Store) -> None:
        self._awaited, self._lock, self._pid = store.awaited, Lock(), os.getpid()
        self._reads = store.reads
        self.callers: set[object] = set()  # of `wait`, also those that poll by themselves
        self._waiters: dict[str, set[Wake]] = {}  # by run
        self._covered: set[str] = set()
        self._new: dict[str, float] = {}  # each with when to mark it
        self._is_running, self._used_at = False, 0.0
        self._bell: socket.socket | None = None  # tells the thread of new runs

    def covers(self, run_id: str) -> bool:
        """Whether its waiters are sure to be woken, and so need not poll."""
        return run_id in self._new or run_id in self._covered

    @contextmanager
    def waking(self, run_id: str, wake: Wake) -> Iterator[None]:
        """Calls `wake` on another thread: with the run at rest, or with None if not covered."""
        with self._lock:
            self._waiters.setdefault(run_id, set()).add(wake)
            if self._bell and run_id not in self._covered:
                if not self._new:
                    self._bell.send(b".")
                self._new.setdefault(run_id, monotonic() + POLLING_SPELL)
            if not self._is_running:
                with suppress(RuntimeError):  # no thread can be started while the interpreter exits
                    Thread(target=self._serve, name="sagas-notifier", daemon=True).start()
                    self._is_running = True
        try:
            yield
        finally:
            with self._lock:
                self._used_at = monotonic()
                self._waiters[run_id].discard(wake)
                if not self._waiters[run_id]:
                    del self._waiters[run_id]
                    self._covered.discard(run_id)
                    self._new.pop(run_id, None)

    def _serve(self) -> None:
        while True:
            pause = 0
            try:
                if notifications := self._awaited.listen():
                    self._follow(notifications)
                else:
                    pause = ASK_AGAIN_AFTER
            except Exception as error:
                logger.debug("waiters poll, since listening failed: %s", describe_error(error))
                pause = LISTEN_AGAIN_AFTER
            self._wake(self._waiters)
            sleep(pause)
            with self._lock:
                if not self._waiters or self._is_inherited:
                    self._is_running = False
                    return

    @property
    def _is_inherited(self) -> bool:
        """A greenlet, unlike a thread, goes on in a forked child."""
        return os.getpid() != self._pid

    def _follow(self, notifications: Notifications) -> None:
        with ExitStack() as stack:
            stack.callback(lambda: None if self._is_inherited else notifications.close())
            bell, ringing = map(stack.enter_context, map(closing, socket.socketpair()))
            selector = stack.enter_context(selectors.DefaultSelector())
            for each in (notifications, ringing):
                selector.register(each, selectors.EVENT_READ)
            stack.callback(self._use_bell, None)
            self._use_bell(bell)
            mark_at, look_at = 0.0, monotonic() + LOOK_EVERY
            while self._waiters or monotonic() < self._used_at + LINGER:
                now = monotonic()
                with self._lock:
                    marked = {each for each, at in self._new.items() if at <= now}
                    if now >= mark_at:
                        marked |= self._waiters.keys() - self._covered - self._new.keys()
                        mark_at = now + MARK_AGAIN_AFTER
                    looked = marked | self._new.keys()
                    if now >= look_at:
                        looked, look_at = set(self._waiters), now + LOOK_EVERY
                self._cover(marked, looked)
                pause = POLL_EVERY if self._new else max(0, mark_at - monotonic())
                ready = [key.fileobj for key, _ in selector.select(pause)]
                if self._is_inherited:
                    return
                if ringing in ready:
                    ringing.recv(4096)
                self._hand_over(notifications.read())

    def _use_bell(self, bell: socket.socket | None) -> None:
        with self._lock:
            self._bell = bell

    def _cover(self, to_mark: set[str], to_look_at: set[str]) -> None:
        """A commit that comes after the look has seen the mark, so no ending falls between."""
        if to_mark:
            self._awaited.mark(to_mark)
        if to_look_at:
            resting, notifying = self._awaited.look(to_look_at)
            with self._lock:
                self._covered |= self._waiters.keys() & notifying
                unmarked = (to_look_at - notifying) & (self._covered | self._new.keys() & to_mark)
                for each in notifying:
                    self._new.pop(each, None)
            self._hand_over(resting)
            self._wake(unmarked - resting)

    def _hand_over(self, ids: Iterable[str]) -> None:
        """One statement reads these runs for all their waiters. Each meets a damaged run itself."""
        if own := [each for each in ids if each in self._waiters]:
            self._wake(own, self._reads.load(own, None, lambda *_: None, with_history=True))

    def _wake(self, ids: Iterable[str], found: Mapping[str, Snapshot] = {}) -> None:
        with self._lock:
            ids = list(ids)
            self._covered.difference_update(ids)
            for each in ids:
                self._new.pop(each, None)
            wakes = [(wake, each) for each in ids for wake in self._waiters.get(each, ())]
        for wake, each in wakes:
            with suppress(RuntimeError):  # its event loop has been closed
                wake(found.get(each))


_notifiers: PerProcess[dict[Store, Notifier]] = PerProcess(dict)


def notifier_of(store: Store) -> Notifier:
    known = _notifiers()
    return known.get(store) or known.setdefault(store, Notifier(store))
