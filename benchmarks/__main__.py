"""`make bench`, or `make bench ONLY="latency growth"`."""

import sys

from benchmarks import recovery, speed
from benchmarks.harness import Bench
from tests.support.servers import Postgres, Redis

PARTS = (
    speed.throughput,
    speed.latency,
    speed.half_load,
    speed.waiting_steps,
    speed.queue_per_step,
    speed.features,
    speed.interfaces,
    speed.many_workers,
    speed.waiting,
    speed.storage,
    speed.growth,
    speed.scale,
    speed.operators,
    speed.processes,
    speed.migration,
    speed.tools,
    recovery.recovery,
    speed.soak,
)

by_name = {part.__name__: part for part in PARTS}
if unknown := set(sys.argv[1:]) - by_name.keys():
    sys.exit(f"there is no benchmark {min(unknown)}; choose from: {' '.join(by_name)}")
with Postgres() as postgres, Redis() as redis:
    for name in sys.argv[1:] or by_name:
        by_name[name](Bench(postgres, redis))
