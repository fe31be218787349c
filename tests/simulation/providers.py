"""The outside world. It keeps the promises that the outcome rules rely on, and no others."""

from collections import Counter
from math import inf

from sagas.core.events import Answer, Outcome
from sagas.core.plan import COMPENSATE, action_of
from sagas.core.state import State
from tests.simulation.plans import SETTLE

REJECTED = Answer(Outcome.REJECTED, "no")
TRY_AGAIN = Answer(Outcome.TRY_AGAIN, "busy")
# Refusals that the provider may have stored under their key.
STORED = (
    Answer(Outcome.REJECTED, "declined", new_key=True),
    Answer(Outcome.TRY_AGAIN, "no funds", new_key=True),
)
NEVER_LEFT = Answer(Outcome.TRY_AGAIN, "refused to connect", network_error=True)
NOT_DONE = Answer(Outcome.NOT_DONE)
ERROR = Answer(Outcome.UNKNOWN, "error")
NETWORK_ERROR = Answer(Outcome.UNKNOWN, "timed out", network_error=True)


class Violation(AssertionError):
    pass


class Providers:
    """An operation is a run's id and a name."""

    def __init__(self, world):
        self.world, self.random = world, world.random
        # Like a PUT and a DELETE of one resource, where undoing it also frees its key.
        self.forgets_when_undone = not world.long_freezes and self.random.random() < 0.5
        # An outage lasts at least until a repair, so retries that never give up are noticed.
        self.calls_before_outage = self.random.randrange(5) if self.random.random() < 0.05 else inf
        self.outage = self.random.choice(["lost", "lost", "no reply"])
        self.replays = self.random.random() < 0.3
        self.made, self.standing = Counter(), Counter()
        self.sent_after_stopping = set()
        self._remembered_until, self._shows_from, self._barrier = {}, {}, {}
        self._refusals = {}
        # As with an authorization, a void also takes back what has been granted.
        self.voids_effects = self.random.random() < 0.4
        self._pending, self._voided, self.abandoned = {}, set(), set()

    def request(self, operation, claim, done):
        world, key = self.world, (operation, claim.key)
        fate = (
            self.random.choice(["ok", "reject", "busy", "lost", "no reply", "slow", "slow"])
            if world.trouble(0.55)
            else "ok"
        )
        error = self.random.choice([ERROR, NETWORK_ERROR])
        self.calls_before_outage -= 1
        if self.calls_before_outage < 0:
            fate, error = self.outage, NETWORK_ERROR
        world.log(f"provider: {operation[1]} #{claim.number} {fate}")
        if fate == "busy":
            # A 400 that comes before the key is looked at cannot be told from a stored one.
            return self.random.choice([TRY_AGAIN, NEVER_LEFT, *STORED[1:] * 2 * self.replays])
        if fate == "lost":
            return error
        if fate == "reject" and not self._remembers(key):
            if not (self.replays and claim.key_ttl):
                return REJECTED
            self._refusals.setdefault(key, self.random.choice(STORED))
        if key in self._refusals:
            return self._refusals[key] if fate in ("ok", "reject") else error
        delay = self.random.uniform(0, SETTLE) if fate == "slow" else 0
        self.land_after(delay, operation, claim, lag=self.random.uniform(0, SETTLE - delay))
        return done if fate in ("ok", "reject") else error

    def accept(self, operation, claim, done, reply):
        """Decides within the time given, and then calls a webhook that may be lost or doubled."""
        within, rejects, received_at = 30, self.world.trouble(0.4), self.world.now

        key = operation, claim.key
        self._pending[claim.token] = key
        if self.world.runs[operation[0]].plan.void(operation[1]) and self.world.trouble(0.3):
            self.abandoned.add(claim.token)

        def decide():
            if claim.token in self.abandoned or self._pending.pop(claim.token, None) is None:
                return
            if claim.key_ttl and key in self._voided:
                return
            refused = rejects and not self._remembers((operation, claim.key))
            if not refused:
                self.land_after(0, operation, claim, received_at=received_at)
            reply(REJECTED if refused else done, f"event-{claim.token}")

        self.world.after(self.random.uniform(0, within), decide)
        return Answer(Outcome.ACCEPTED, after=within, new_key=self.replays)

    def void(self, operation, claim, action_key, done):
        action = operation[0], action_of(operation[1])
        key, fate = (action, action_key), "ok"
        if self.world.trouble(0.35):
            fate = self.random.choice(["busy", "lost", "no reply"])
        self.world.log(f"provider: {operation[1]} #{claim.number} {fate}")
        if fate in ("busy", "lost"):
            return TRY_AGAIN if fate == "busy" else ERROR
        if key in self._shows_from and not (self.voids_effects and self._may_take_back(action)):
            return REJECTED if fate == "ok" else ERROR
        if self._shows_from.pop(key, None) is not None:
            self.made[action] = self.standing[action] = 0
        self._pending = {token: each for token, each in self._pending.items() if each != key}
        self._voided.add(key)
        self._shows_from.setdefault((operation, claim.key), self.world.now)
        self.made[operation] = 1
        return done if fate == "ok" else ERROR

    def _may_take_back(self, action):
        return self.standing[action] == self.made[action] == 1

    def behind_barrier(self, operation, claim, renewed, done):
        number, kept = self._barrier.get((operation, claim.key), (0, None))
        if kept is done or claim.number <= number or (kept is REJECTED and number > renewed):
            return kept
        answer = self.random.choice([REJECTED, TRY_AGAIN]) if self.world.trouble(0.3) else done
        self._barrier[operation, claim.key] = claim.number, answer
        if answer is done:
            self.land_after(0, operation, claim)
        return answer

    def is_pending(self, operation, key):
        return (operation, key) in self._pending.values() and not self.shows(operation, key)

    def shows(self, operation, key):
        return self._shows_from.get((operation, key), inf) <= self.world.now

    def land_after(self, delay, operation, claim, lag=0, received_at=None):
        def land():
            key, now = (operation, claim.key), self.world.now
            if claim.key_ttl and key in self._refusals:  # a resend overtook it, and was refused
                return
            if claim.key_ttl and self._remembered_until.get(key, 0) > (received_at or now):
                return
            if claim.key_ttl:
                self._remembered_until[key] = now + claim.key_ttl
            self._shows_from.setdefault(key, now + lag)
            self._take_effect(operation)

        self.world.after(delay, land) if delay else land()

    def _remembers(self, key):
        return self._remembered_until.get(key, 0) > self.world.now

    def _take_effect(self, operation):
        run_id, name = operation
        self.world.log(f"effect: {name} of {run_id[-2:]}")
        self.made[operation] += 1
        # A frozen attempt that wakes cannot be stopped. It must come to light: see `judge`.
        if self.made[operation] > 1 and operation not in self.sent_after_stopping:
            raise Violation(f"{name} took effect twice")
        action, run = (run_id, action_of(name)), self.world.runs[run_id]
        if (
            not self.sent_after_stopping
            and run.plan.action(name)
            and not run.plan.never_parks(name)
        ):
            for other in run.plan.alternatives(name):
                if other != name and self.standing[run_id, other]:
                    raise Violation(f"{name} took effect, and so has {other}")
            if run.finishing and run.state is State.COMPLETED:
                raise Violation(f"{name} took effect after the run had finished")
        if not name.endswith(COMPENSATE):
            self.standing[action] += 1
        elif self.standing[action]:
            self.standing[action] -= 1
            if self.forgets_when_undone:
                for each in [key for key in self._remembered_until if key[0] == action]:
                    del self._remembered_until[each]
