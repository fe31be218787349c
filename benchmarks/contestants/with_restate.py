"""A Restate workflow of four durable steps, on its server with fsync on and the Python SDK."""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import restate
import uvloop

from benchmarks.contestants import (
    IO_SECONDS,
    call_each,
    call_steadily,
    given,
    measure,
    option,
    running,
)

order = restate.Workflow("order")


service = restate.Service("service")
account = restate.VirtualObject("account")
AS_JSON = {"Content-Type": "application/json"}
TEXT = "x" * option("bytes", 0)


async def step():
    if given.work == "io":
        await asyncio.sleep(IO_SECONDS)
    return TEXT


async def refuse():
    raise restate.TerminalError("refused")


async def steps(ctx, count=4):
    for number in range(count):
        await ctx.run_typed(f"step{number}", step)


@service.handler()
async def act(ctx: restate.Context) -> None:
    await steps(ctx, 1)


@account.handler()
async def locked(ctx: restate.ObjectContext) -> None:
    """An object's handlers run one at a time for each key."""
    await steps(ctx)


@order.main()
async def run(ctx: restate.WorkflowContext, text: str) -> None:
    if given.work == "remote":
        for _ in range(4):
            await ctx.service_call(act, None)
    elif given.work == "unwinds":
        await steps(ctx, 3)
        with suppress(restate.TerminalError):
            await ctx.run_typed("refuse", refuse)
        await steps(ctx, 3)
    elif given.work == "each":
        await restate.gather(*(ctx.run_typed(f"item{n}", step) for n in range(given.items)))
    else:
        await steps(ctx)


app = restate.app([order, service, account])


class Caller:
    async def connect(self, admin, service):
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), skip_auto_headers=["Content-Type"]
        )
        for _ in range(600):
            with suppress(aiohttp.ClientError):
                body = {"uri": f"http://127.0.0.1:{service}"}
                async with self.session.post(
                    f"http://127.0.0.1:{admin}/deployments",
                    json=body,
                    headers=AS_JSON,
                ) as response:
                    if response.ok:
                        return await asyncio.sleep(1)
            await asyncio.sleep(0.1)
        raise TimeoutError

    async def run_one(self, key):
        paths = {"own_lock": f"account/{key}/locked", "one_lock": "account/1/locked"}
        url = f"http://127.0.0.1:{given.ports[0]}/{paths.get(given.work, f'order/{key}/run')}"
        body = {} if given.work in paths else {"data": f'"{TEXT}"', "headers": AS_JSON}
        async with self.session.post(url, **body) as response:
            response.raise_for_status()
            await response.read()


if __name__ == "__main__":
    ingress, admin, node, service = given.ports
    [server] = Path(sys.prefix).glob("node_modules/@restatedev/restate-server-*/bin/restate-server")
    settings = {
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_BIND_IP": "127.0.0.1",
        "RESTATE_ADVERTISED_HOST": "127.0.0.1",
        "RESTATE_BIND_PORT": node,
        "RESTATE_LISTEN_MODE": "tcp",
        "RESTATE_INGRESS__BIND_ADDRESS": f"127.0.0.1:{ingress}",
        "RESTATE_ADMIN__BIND_ADDRESS": f"127.0.0.1:{admin}",
        "RESTATE_DEFAULT_NUM_PARTITIONS": option("partitions", 1),
        "RESTATE_LOG_FILTER": "error",
    }
    env = os.environ | {name: str(value) for name, value in settings.items()}
    granian = (
        "-m",
        "granian",
        "--interface",
        "asginl",
        "--http",
        "2",
        "--host",
        "127.0.0.1",
        "--port",
        service,
    )
    granian += (
        "--loop",
        "uvloop",
        "--workers",
        option("workers", 1),
        "--no-log",
        f"{__spec__.name}:app",
    )
    with (
        TemporaryDirectory() as folder,
        running(server, "--base-dir", folder, env=env),
        running(sys.executable, *granian),
    ):
        loop, caller = uvloop.new_event_loop(), Caller()
        loop.run_until_complete(caller.connect(admin, service))
        measure(
            lambda keys: loop.run_until_complete(call_each(caller.run_one, keys)),
            lambda key: loop.run_until_complete(caller.run_one(key)),
            lambda keys: loop.run_until_complete(call_steadily(caller.run_one, keys)),
        )
        loop.run_until_complete(caller.session.close())
