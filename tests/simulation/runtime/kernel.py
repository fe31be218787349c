"""Processes, threads and a clock. A thread is a greenlet, and runs until it has to wait."""

import heapq
from contextlib import contextmanager
from itertools import count
from math import inf

from greenlet import GreenletExit, getcurrent, greenlet

START = 100_000.0  # the store takes time 0 for long ago
TICK = 1e-6  # the resolution of PostgreSQL's clock, and the least that a timed wait takes


class Process:
    def __init__(self, kernel, name):
        self.kernel, self.name, self.threads = kernel, name, []
        self.is_dead, self.frozen_until = False, 0
        self.booted_at = kernel.random.uniform(0, START / 2)  # so that no two clocks agree

    def spawn(self, target, *arguments):
        thread = Thread(self, lambda: target(*arguments))
        self.threads.append(thread)
        thread.wake()
        return thread

    def kill(self):
        """Each thread unwinds, and gets no further than its next wait."""
        self.is_dead = True
        for thread in self.threads:
            thread.wake()


class Thread(greenlet):
    def __init__(self, process, target):
        super().__init__(parent=process.kernel.loop)
        self.process, self._target = process, target
        self.ended, self.waits, self.error = Event(process.kernel), 0, None

    def run(self):
        try:
            with self.process.kernel.checked():
                if not self.process.is_dead:
                    self._target()
        finally:
            self.process.threads.remove(self)
            self.ended.set()

    def wake(self, delay=0):
        self.process.kernel.after(delay, lambda waits=self.waits: self._resume(waits))

    def interrupt(self, error):
        """As a signal does."""
        self.error = error
        self.wake()

    def _resume(self, waits):
        process = self.process
        if waits != self.waits or self.dead:  # something else has ended that wait
            return
        if process.frozen_until > process.kernel.now and not process.is_dead:
            self.wake(process.frozen_until - process.kernel.now)
        else:
            self.waits += 1
            self.switch()


class Kernel:
    def __init__(self, random):
        self.random, self.now, self.loop = random, START, getcurrent()
        self._timers, self._numbers, self._processes, self._failure = [], count(), [], None

    def process(self, name):
        self._processes.append(Process(self, name))
        return self._processes[-1]

    def after(self, delay, action):
        if delay < inf:
            at = round(self.now + (delay and max(delay, TICK)), 6)
            heapq.heappush(self._timers, (at, next(self._numbers), action))

    def run(self, main):
        """Until that thread ends, or a check fails."""
        try:
            while not (main.dead or self._failure):
                self.now, _, action = heapq.heappop(self._timers)
                action()
            failure = self._failure
        finally:
            for process in self._processes:
                process.is_dead = True
            for process in self._processes:
                while process.threads:
                    process.threads[0].switch()
        if failure:
            raise failure

    @contextmanager
    def checked(self):
        """An error in here ends the simulation, where the product might have caught it."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error):
        self._failure = self._failure or error
        getcurrent().process.is_dead = True
        raise GreenletExit

    def wait(self, timeout=inf):
        """Until the thread is woken."""
        thread = getcurrent()
        if not (thread.process.is_dead or thread.error):
            thread.wake(max(timeout, TICK))
            self.loop.switch()
        if thread.process.is_dead:
            raise GreenletExit
        if error := thread.error:
            thread.error = None
            raise error

    def sleep(self, seconds):
        until = self.now + seconds
        self.wait(seconds)
        while self.now < until - TICK:
            self.wait(until - self.now)


class Condition:
    """It needs no lock, since no thread is ever preempted."""

    def __init__(self, kernel):
        self._kernel, self._waiting = kernel, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def wait(self, timeout=None):
        self._waiting.append(thread := getcurrent())
        try:
            self._kernel.wait(inf if timeout is None else timeout)
        finally:
            self._waiting.remove(thread)

    def wait_for(self, holds, timeout=None):
        until = inf if timeout is None else self._kernel.now + timeout
        while not holds() and self._kernel.now < until:
            self.wait(until - self._kernel.now)
        return holds()

    def notify_all(self):
        for thread in self._waiting:
            thread.wake()

    notify = notify_all


class Event:
    def __init__(self, kernel):
        self._changed, self._is_set = Condition(kernel), False

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        self._changed.notify_all()

    def clear(self):
        self._is_set = False

    def wait(self, timeout=None):
        return self._changed.wait_for(self.is_set, timeout)


class Lock:
    def __init__(self, kernel):
        self._free = Event(kernel)
        self._free.set()

    def acquire(self, blocking=True, timeout=-1):
        if is_free := self._free.wait(0 if not blocking else None if timeout < 0 else timeout):
            self._free.clear()
        return is_free

    def release(self, *_):
        self._free.set()

    __enter__, __exit__ = acquire, release
