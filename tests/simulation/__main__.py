"""`make simulate [MODE=m] [SCHEDULES=n]` tries that many seeds. `SEED=n` shows one's trace."""

import sys
import time
import traceback
from contextlib import ExitStack
from math import inf
from multiprocessing import Pool

import click
from msgspec.structs import astuple

from tests.simulation.runtime import databases
from tests.simulation.runtime.world import RuntimeWorld
from tests.simulation.world import World
from tests.support import servers

# For each mode: the schedules of a full run, and those that a process takes at a time.
SIZES = {"core": (1_000_000, 500), "sqlite": (2000, 10), "postgresql": (500, 5)}
_server = None  # of this process, in the runtime's modes


def play(seed, server=None):
    """With a server, the runtime mode. A function in place of a seed gives a staged world."""
    world = RuntimeWorld(seed, server) if server else seed() if callable(seed) else World(seed)
    try:
        world.play()
    except Exception as error:
        world.error = error
        return world, f"seed {seed}: {type(error).__name__}: {error}"
    return world, None


def block(seeds, server=None):
    return [problem for seed in seeds if (problem := play(seed, server)[1])]


def _connect(mode, postgres):
    global _server
    if mode != "core":
        _server = databases.Postgres(postgres.create_database()) if postgres else databases.Sqlite()


def _measure(seeds):
    """The problems, and in the runtime's modes the figures of each seed that has none."""
    played = [play(seed, _server) for seed in seeds]
    figures = [world.figures for world, problem in played if _server and not problem]
    return [problem for _, problem in played if problem], figures


def _replay(seed):
    world, problem = play(seed, _server)
    for plan in (*world.plans.roots, *world.plans.children.values()):
        print(*plan.steps, sep="\n")
        for name, policy in plan.policies.items():
            print(name, world.plans.traits.get((plan.saga, name)), policy)
    for at, line in world.trace:
        text = line if isinstance(line, str) else " ".join(map(str, [line[0], *astuple(line[1])]))
        print(f"{at:10.3f}", text)
    if problem:
        traceback.print_exception(world.error, file=sys.stdout)
    return problem


@click.command()
@click.option("--mode", type=click.Choice(list(SIZES)), default="core")
@click.option("--schedules", type=int)
@click.option("--first", default=0)
@click.option("--seed", type=int)
@click.option("--seconds", default=inf, help="Stops after about this long.")
@click.option("--processes", type=int, help="One for each core by default.")
def main(mode, schedules, first, seed, seconds, processes):
    with ExitStack() as stack:
        postgres = stack.enter_context(servers.Postgres()) if mode == "postgresql" else None
        if seed is not None:
            _connect(mode, postgres)
            sys.exit(_replay(seed))
        seeds, size = range(first, first + (schedules or SIZES[mode][0])), SIZES[mode][1]
        began, tried, problems, figures = time.monotonic(), 0, [], []
        with Pool(processes, _connect, (mode, postgres)) as pool:
            blocks = [seeds[at : at + size] for at in range(0, len(seeds), size)]
            for some, (found, measured) in zip(blocks, pool.imap(_measure, blocks), strict=True):
                tried, problems, figures = tried + len(some), problems + found, figures + measured
                print(*found, sep="\n", end="\n" * bool(found), flush=True)
                if time.monotonic() - began > seconds:
                    break
    print(f"{tried:,} schedules, {len(problems)} failed, in {time.monotonic() - began:.0f} s")
    for name in figures[0] if figures else ():
        values = [each[name] for each in figures]
        print(f"{name}: {sum(values):,.0f} in all, at most {max(values):,.0f}")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
