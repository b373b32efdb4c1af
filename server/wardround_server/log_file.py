"""The coordinator's rotating log file."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Literal

LOG_FILE = "coordinator.log"
_MAX_FILE_BYTES = 5 * 10**6
_BACKUP_COUNT = 3

LogLevel = Literal["debug", "info", "warning", "error"]


class _LogFileHandler(RotatingFileHandler):
    """Ignores write errors: a full disk is reported once, through the run's status."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def log_to_directory(directory: Path, level: LogLevel = "info") -> Iterator[None]:
    """Append the coordinator's log records to `coordinator.log` within the block.

    Args:
        directory: An existing coordinator or run directory.
        level: The lowest level to write. `debug` adds one line per command sent to a site.
    """
    handler = _LogFileHandler(
        directory / LOG_FILE,
        maxBytes=_MAX_FILE_BYTES,
        backupCount=_BACKUP_COUNT,
        encoding="utf-8",
        errors="backslashreplace",
        delay=True,
    )
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    package_logger = logging.getLogger("wardround_server")
    with ExitStack() as stack:
        stack.callback(handler.close)
        stack.callback(package_logger.setLevel, package_logger.level)
        package_logger.setLevel(level.upper())
        # uvicorn logs the tracebacks of HTTP handlers.
        for logger in (package_logger, logging.getLogger("uvicorn.error")):
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        yield
