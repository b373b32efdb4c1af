"""A relay on loopback that adds latency and a bandwidth limit between sites and coordinator."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from unittest.mock import patch

from wardround_common.protocol.enrolment import split_address
from wardround_common.runtime.processes import LOOPBACK, ProcessGroup

ONE_WAY_DELAY_S = 0.05
BYTES_PER_S = 50e6 / 8


class Channel:
    """One direction of the link. All connections share its bandwidth."""

    def __init__(self) -> None:
        self.free_at = 0.0

    async def forward_stream(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while data := await reader.read(2**16):
                self.free_at = max(self.free_at, loop.time()) + len(data) / BYTES_PER_S
                loop.call_at(self.free_at + ONE_WAY_DELAY_S, writer.write, data)
                await asyncio.sleep(self.free_at - ONE_WAY_DELAY_S - loop.time())
        loop.call_at(max(self.free_at, loop.time()) + 2 * ONE_WAY_DELAY_S, writer.close)


async def serve_relay(listener: socket.socket, gateway: str) -> None:
    uplink, downlink = Channel(), Channel()

    async def handle_connection(
        from_site: asyncio.StreamReader, to_site: asyncio.StreamWriter
    ) -> None:
        from_gateway, to_gateway = await asyncio.open_connection(*split_address(gateway))
        await asyncio.gather(
            uplink.forward_stream(from_site, to_gateway),
            downlink.forward_stream(from_gateway, to_site),
        )

    await (await asyncio.start_server(handle_connection, sock=listener)).serve_forever()


@contextmanager
def simulate_slow_link() -> Iterator[None]:
    """Route the sites of any simulation started in this context through the relay."""
    start_process = ProcessGroup.start

    def start_behind_relay(self, name, target, arguments, **options) -> None:
        if "forked_sites" in target:
            listener = socket.create_server((LOOPBACK, 0))
            relay_coroutine = serve_relay(listener, arguments[0])
            threading.Thread(target=asyncio.run, args=(relay_coroutine,), daemon=True).start()
            arguments = [f"{LOOPBACK}:{listener.getsockname()[1]}", *arguments[1:]]
        start_process(self, name, target, arguments, **options)

    with patch.object(ProcessGroup, "start", start_behind_relay):
        yield
