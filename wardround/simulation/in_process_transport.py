"""Simulated sites that run in this process and are called directly."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from wardround_client import keys
from wardround_client.config import SiteDirectory
from wardround_client.data import encoder_cache
from wardround_client.worker.command_handler import CommandHandler


class InProcessTransport:
    poll_wait_s = 0.25
    max_concurrent_transfers = 1

    def __init__(self, handlers: Mapping[str, CommandHandler]) -> None:
        self._handlers = handlers

    def exchange(self, site: str, payload: bytes, stop: threading.Event) -> bytes:
        return self._handlers[site].handle(payload)


@contextmanager
def start_in_process_sites(
    directories: Mapping[str, SiteDirectory],
) -> Iterator[InProcessTransport]:
    for directory in directories.values():
        keys.ensure_key(directory.key)
    with ExitStack() as stack:
        stack.enter_context(encoder_cache.retain_memory())
        executor = stack.enter_context(ThreadPoolExecutor(1))
        handlers = {
            name: CommandHandler(directory, executor) for name, directory in directories.items()
        }
        for handler in handlers.values():
            stack.callback(handler.close)
        yield InProcessTransport(handlers)
