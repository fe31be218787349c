"""The orders that customers place, and what each should leave in the ledger."""

from dataclasses import dataclass

# The effects of a completed run, in order. Those joined by "|" may come in any order.
# Where there are two, an order's `option` chooses the second.
OLD_SHAPES = {
    "straight": ["reserve charge ship"],
    "parallel": ["reserve flight|hotel ship"],
    "branches": ["reserve post ship", "reserve courier ship"],
    "fan_out": ["reserve pick0|pick1|pick2|pick3 ship"],
    "children": ["reserve pack label ship"],
    "locks": ["debit credit"],
    "limits": ["quote book"],
    "timers": ["reserve remind"],
    "signals": ["reserve ship"],
    "webhooks": ["reserve pay ship"],
    "pivots": ["reserve capture ship"],
    "atomic": ["debit credit ship"],
    "async": ["reserve charge"],
    "remote": ["reserve charge ship"],
    "flows": ["reserve pack|charge"],
}
SHAPES = OLD_SHAPES | {
    "voids": ["reserve pay ship"],
    "rounds": ["reserve collect2 ship"],
    "fallbacks": ["reserve first ship", "reserve second ship"],
    "early_finish": ["reserve bill chase", "reserve bill"],
}
AFTER_THE_DEPLOY = "reserve screen charge ship"  # of "straight"
FAILED_BY_OPTION = ("locks", "voids")  # overdrawn, and abandoned by the customer
# A decline elsewhere would park the run or start a fallback, or does not come from the provider.
_DECLINABLE = {
    "pivots": ["reserve", "capture"],
    "atomic": ["ship"],
    "locks": [None],
    "fallbacks": ["reserve", "ship"],
}


@dataclass
class Order:
    ref: str
    shape: str
    option: bool = False
    account: int = 0
    declined: str | None = None  # the effect that the provider refuses
    cancel_after: float | None = None
    # What has happened to it:
    is_started: bool = False  # `start` has returned
    is_cancelled: bool = False  # `cancel` has returned
    approved_at: float | None = None

    @classmethod
    def draw(cls, ref, shape, random):
        order = cls(ref, shape, random.random() < 0.3, random.randrange(4))
        if random.random() < 0.15:
            order.declined = random.choice(_DECLINABLE.get(shape) or list(order.stages()))
        if random.random() < 0.05:
            order.cancel_after = random.uniform(0, 1)
        return order

    @property
    def input(self):
        return {"ref": self.ref, "option": self.option, "account": self.account}

    @property
    def must_fail(self):
        by_option = self.option and self.shape in FAILED_BY_OPTION
        return bool(self.declined or self.is_cancelled or by_option)

    def declines(self, effect):
        return effect == self.declined or (effect == "first" and self.option)

    def stages(self, is_redeployed=False):
        """Each effect, with its place in the order."""
        effects = AFTER_THE_DEPLOY if is_redeployed else SHAPES[self.shape][-self.option]
        return {each: n for n, stage in enumerate(effects.split()) for each in stage.split("|")}
