"""`site start`: run a SuperNode and a worker, and restart either when it exits."""

import logging
import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import NoReturn

from wardround_client import keys
from wardround_client.config import SiteDirectory
from wardround_client.transport import enrolment
from wardround_client.transport.flower import SuperNode
from wardround_common.errors import ConfigError, TransportError, WardroundError
from wardround_common.io.locks import lock_directory
from wardround_common.protocol.enrolment import EnrolmentRequest, compute_fingerprint
from wardround_common.runtime.prefetch import limit_blas_threads
from wardround_common.runtime.processes import COMPUTE_ENVIRONMENT, ChildExitedError, ProcessGroup

logger = logging.getLogger(__name__)

# A SuperNode keeps a record of every message until it exits.
MAX_SUPERNODE_AGE_S = 6 * 3600
_RETRY_S = 3
_CONFIG_ERROR_STATUS = 78  # EX_CONFIG in sysexits.h


def log_to_terminal() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%F %T"))
    logging.getLogger("wardround_client").addHandler(handler)
    logging.getLogger("wardround_client").setLevel(logging.INFO)


def serve_site(directory: SiteDirectory) -> NoReturn:
    """Serve until an interrupt, an invalid site.toml, or the coordinator rejects the site's key."""
    logger.info("Site %s is starting.", directory.read_config().name)
    with lock_directory(directory.root):
        directory.create()
        directory.crash_counter.unlink(missing_ok=True)  # A stop or a reboot is not a job's crash.
        while True:
            try:
                _serve_with_worker(directory)
            except ChildExitedError as error:
                if error.status == _CONFIG_ERROR_STATUS:
                    raise ConfigError(
                        f"The worker cannot start. Run: wardround site check {directory.root}"
                    ) from error
                logger.warning("The worker exited with status %d. Restarting it.", error.status)
            except OSError as error:
                logger.warning("Cannot write to %s: %s. Retrying.", directory.root, error.strerror)
            time.sleep(_RETRY_S)


def _serve_with_worker(directory: SiteDirectory) -> NoReturn:
    node = SuperNode.create(directory)
    with ProcessGroup() as worker:
        worker.start(
            "The worker",
            f"{__name__}:run_worker_process",
            [directory.root, node.port],
            environment=COMPUTE_ENVIRONMENT,
        )
        while True:
            _wait_for_coordinator(directory, worker)
            config = directory.read_config()
            # A SuperNode exits whenever the coordinator restarts. The worker keeps training.
            with ProcessGroup() as supernode:
                node.start(supernode, enrolment.get_address(config), enrolment.get_proxy(config))
                restart_time = time.monotonic() + MAX_SUPERNODE_AGE_S
                while supernode.running and time.monotonic() < restart_time:
                    worker.check()
                    time.sleep(0.5)
            if time.monotonic() < restart_time:
                logger.warning(
                    "The connection ended. See %s, or run: wardround site check", node.log_path
                )
            time.sleep(1)


def _wait_for_coordinator(directory: SiteDirectory, worker: ProcessGroup) -> None:
    request = EnrolmentRequest(action="ask", public_key=keys.read_public_key(directory.key))
    logged_reason = None
    while True:
        worker.check()
        if (reason := _get_wait_reason(directory, request)) is None:
            logger.info("Connecting to the coordinator at %s.", directory.read_config().address)
            return
        if reason != logged_reason:
            logger.warning("Waiting. %s", reason)
            logged_reason = reason
        time.sleep(_RETRY_S)


def _get_wait_reason(directory: SiteDirectory, request: EnrolmentRequest) -> str | None:
    """Return why the site cannot connect yet, or None if the coordinator admits its key."""
    try:
        response = enrolment.send_enrolment_request(directory, directory.read_config(), request)
    except enrolment.CoordinatorConnectionError as error:
        return str(error)
    match response.reply.standing:
        case "enrolled":
            return None
        case "unconfirmed":
            return (
                "The coordinator was restored from a backup, and its operator must confirm this "
                f"site's key, {compute_fingerprint(request.public_key)}."
            )
        case status:
            raise TransportError(
                f"The coordinator reports this site's key as {status}, not enrolled. Ask for a "
                "new invitation and join again, or run: wardround site leave"
            )


def run_worker_process() -> None:
    """The worker's entry point. Arguments: the site directory, and its SuperNode's port."""
    log_to_terminal()
    run_worker(SiteDirectory(Path(sys.argv[1])), int(sys.argv[2]))


def run_worker(
    directory: SiteDirectory, port: int, job_lock: AbstractContextManager[object] | None = None
) -> None:
    """Answer the SuperNode on `port`. Each job holds `job_lock`, which workers may share."""
    from wardround_client.data import encoder_cache
    from wardround_client.worker.command_handler import CommandHandler

    @contextmanager
    def open_job_context() -> Iterator[None]:
        with job_lock or nullcontext(), encoder_cache.retain_memory():
            yield

    limit_blas_threads()
    try:
        if max_memory_gb := directory.read_config().max_memory_gb:
            resource.setrlimit(resource.RLIMIT_DATA, (int(max_memory_gb * 1e9),) * 2)
        handler = CommandHandler(directory, ThreadPoolExecutor(1), open_job_context)
    except WardroundError as error:
        logger.error("%s", error)
        sys.exit(_CONFIG_ERROR_STATUS)
    SuperNode(directory, port).serve_messages(handler.handle)
