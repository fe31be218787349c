"""`make chaos`: orders in all three styles while everything around them fails.

Its sagas have timeouts of seconds. A freeze outlasts a lease, and is shorter than `settle`.
"""

from sagas import Retry
from tests.apps import orders
from tests.apps.across import definitions

LONGEST_FREEZE = 5
for options in (orders.USUAL, orders.KEYED, definitions.QUICK):
    options.update(timeout=12, settle=LONGEST_FREEZE + 1, retry=Retry(50, delay=0.1, max_delay=2))
definitions.QUEUES.update(dict.fromkeys(definitions.QUEUES, "services"))
