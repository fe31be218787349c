"""`make simulate [SCHEDULES=n]` tries that many seeds. `SEED=n` replays one, with its trace."""

import sys
import time
from multiprocessing import Pool

import click
from msgspec.structs import astuple

from tests.simulation.world import World

BLOCK = 500


def play(seed):
    """A function in place of a seed gives a staged world."""
    world = seed() if callable(seed) else World(seed)
    try:
        world.play()
    except Exception as error:
        return world, f"seed {seed}: {type(error).__name__}: {error}"
    return world, None


def block(seeds):
    return [problem for _, problem in map(play, seeds) if problem]


@click.command()
@click.option("--schedules", default=1_000_000)
@click.option("--first", default=0)
@click.option("--seed", type=int)
def main(schedules, first, seed):
    if seed is not None:
        world, problem = play(seed)
        for plan in (world.plans.root, *world.plans.children.values()):
            print(*plan.steps, sep="\n")
            for name, policy in plan.policies.items():
                print(name, world.plans.traits.get((plan.saga, name)), policy)
        for at, line in world.trace:
            print(
                f"{at:9.2f}",
                line if isinstance(line, str) else " ".join(map(str, [line[0], *astuple(line[1])])),
            )
        sys.exit(problem)
    seeds, began, problems = range(first, first + schedules), time.monotonic(), []
    with Pool() as pool:
        for found in pool.imap(
            block, [seeds[at : at + BLOCK] for at in range(0, schedules, BLOCK)]
        ):
            problems += found
            print(*found, sep="\n", end="\n" * bool(found), flush=True)
    print(f"{schedules:,} schedules, {len(problems)} failed, in {time.monotonic() - began:.0f} s")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
