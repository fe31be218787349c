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

from benchmarks.contestants import IO_SECONDS, given, measure, option, running

order = restate.Workflow("order")


async def step():
    if given.work == "io":
        await asyncio.sleep(IO_SECONDS)


@order.main()
async def run(ctx: restate.WorkflowContext) -> None:
    for number in range(4):
        await ctx.run_typed(f"step{number}", step)


app = restate.app([order])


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
                    headers={"Content-Type": "application/json"},
                ) as response:
                    if response.ok:
                        return await asyncio.sleep(1)
            await asyncio.sleep(0.1)
        raise TimeoutError

    async def run_one(self, key):
        async with self.session.post(
            f"http://127.0.0.1:{given.ports[0]}/order/{key}/run"
        ) as response:
            response.raise_for_status()
            await response.read()

    async def run_all(self, keys):
        async def client():
            while keys:
                await self.run_one(keys.pop())

        await asyncio.gather(*(client() for _ in range(option("concurrency", 64))))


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
            lambda keys: loop.run_until_complete(caller.run_all(keys)),
            lambda key: loop.run_until_complete(caller.run_one(key)),
        )
        loop.run_until_complete(caller.session.close())
