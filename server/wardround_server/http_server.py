"""Serve an ASGI app from a background thread."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette

from wardround_common.errors import ConfigError
from wardround_common.protocol.enrolment import split_address
from wardround_server.identity.certificates import Certificates

MAX_CONNECTIONS = 900


def open_listener(address: str, option: str) -> socket.socket:
    """Bind `address`. `option` is the setting that an error message tells the user to change."""
    try:
        host, port = split_address(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot listen on {address}: {error}. Change {option}.") from error


@contextmanager
def serve_app(
    app: Starlette, listener: socket.socket, certificates: Certificates | None = None
) -> Iterator[None]:
    """Serve `app` within the block, over TLS if `certificates` is given. `listener` stays open."""
    config = uvicorn.Config(
        app,
        ssl_certfile=certificates.certificate_path if certificates else None,
        ssl_keyfile=certificates.key_path if certificates else None,
        limit_concurrency=MAX_CONNECTIONS,
        log_config=None,
        log_level="error",
        server_header=False,
        lifespan="off",
        ws="none",
    )
    config.load()
    logging.getLogger("uvicorn.error").addFilter(_is_not_cancellation)
    server = uvicorn.Server(config)

    async def serve_until_exit() -> None:
        await server.serve([listener.dup()])
        for connection in list(server.server_state.connections):
            if not connection.transport.is_closing():
                connection.transport.abort()
        await asyncio.sleep(0)

    def run_event_loop() -> None:
        with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
            runner.run(serve_until_exit())

    thread = threading.Thread(target=run_event_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = server.force_exit = True
        thread.join()


def _is_not_cancellation(record: logging.LogRecord) -> bool:
    """Shutdown cancels open requests, and uvicorn logs each as a handler error."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
