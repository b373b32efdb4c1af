"""The only port that sites reach. It serves enrolment and Flower's Fleet API, and nothing else.

The SuperLink serves its Control API, which needs no credentials, on the same port as the Fleet
API. So it stays on loopback, and the gateway forwards only the calls that an enrolled node needs.

The gateway also holds an empty poll open until a message is ready, because a SuperNode sleeps for
three seconds after each empty poll.
"""

import asyncio
import logging
import socket
import ssl
import time
from base64 import b64decode
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import httpx
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from wardround_common.errors import WardroundError
from wardround_common.protocol import enrolment
from wardround_common.protocol.commands import PROTOCOL
from wardround_server.identity.membership import Membership
from wardround_server.reporting.contact_log import ContactLog
from wardround_server.transport.node_monitor import NodeMonitor

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 8 * 2**20
MAX_ENROLMENT_CALLS_PER_S = 100
# A SuperNode's requests time out after 30 seconds.
_POLL_HOLD_S = 20
_SEND_BLOCK_BYTES = 128 * 2**10
_KEY_HEADER = "flwr-public-key"
_ACTIVATE, _DEACTIVATE, _POLL = "activate-node", "deactivate-node", "pull-messages"
_TRANSFER_CALLS = {
    *("get-run", "get-fab", "push-messages"),
    *("pull-object", "push-object", "confirm-message-received"),
}
_FLEET_CALLS = {_ACTIVATE, _DEACTIVATE, _POLL, "send-node-heartbeat", *_TRANSFER_CALLS}
_HOP_HEADERS = ("host", "connection", "content-length", "transfer-encoding")


class _BodyTooLargeError(Exception):
    pass


class Gateway:
    def __init__(
        self,
        superlink_url: str,
        ssl_context: ssl.SSLContext,
        membership: Membership,
        contacts: ContactLog,
        register_node: Callable[[str, str], bytes],
    ) -> None:
        """`register_node(site, public_key)` returns the node's serialized deactivation request."""
        self._membership = membership
        self._contacts = contacts
        self._register_node = register_node
        self._upstream = httpx.AsyncClient(
            base_url=f"{superlink_url}/v1/fleet/", verify=ssl_context, trust_env=False, timeout=60
        )
        self._loop: asyncio.AbstractEventLoop | None = None
        self._monitors: dict[str, NodeMonitor] = {}
        self._enrolment_times: deque[float] = deque(maxlen=MAX_ENROLMENT_CALLS_PER_S)
        self.app = Starlette(
            routes=[
                Route("/v1/fleet/{call}", self._handle_fleet_call, methods=["POST"]),
                Route(enrolment.PATH, self._handle_enrolment, methods=["POST"]),
            ],
            exception_handlers={
                _BodyTooLargeError: lambda *_: Response(status_code=413),
                **dict.fromkeys(
                    (httpx.HTTPError, ClientDisconnect, WardroundError), _make_retry_response
                ),
            },
        )
        self.app.router.redirect_slashes = False

    def get_monitor(self, site: str) -> NodeMonitor:
        if site not in self._monitors:
            self._monitors.setdefault(site, NodeMonitor())
        return self._monitors[site]

    def notify_site(self, site: str) -> None:
        """End the site's held poll, because a message is ready for it."""
        if self._loop:
            self._loop.call_soon_threadsafe(self.get_monitor(site).release_polls)

    async def _handle_enrolment(self, request: Request) -> Response:
        call_times = self._enrolment_times
        if len(call_times) == call_times.maxlen and time.monotonic() - call_times[0] < 1:
            return Response(status_code=429)
        call_times.append(time.monotonic())
        body = await _read_body(request, enrolment.MAX_BYTES)
        try:
            parsed = enrolment.EnrolmentRequest.model_validate_json(body)
            status = await asyncio.to_thread(self._membership.handle_request, parsed)
        except ValueError:
            return Response(status_code=400)
        logger.debug("Enrolment request %r: the key is %s.", parsed.action, status)
        reply = enrolment.EnrolmentReply(standing=status, protocol=PROTOCOL, time=time.time())
        return Response(reply.model_dump_json(), media_type="application/json")

    async def _handle_fleet_call(self, request: Request) -> Response:
        self._loop, call, public_key = asyncio.get_running_loop(), request.path_params["call"], ""
        if call not in _FLEET_CALLS:
            return Response(status_code=404)
        with suppress(ValueError):
            public_key = b64decode(request.headers.get(_KEY_HEADER, "")).decode()
        # The key is not authenticated here. The SuperLink verifies the request's signature.
        if (site := self._membership.find_site(public_key)) is None:
            return Response(status_code=401)
        monitor, arrival_time = self.get_monitor(site), time.monotonic()
        if monitor.must_reconnect and call != _ACTIVATE:
            return Response(status_code=401)  # The SuperNode exits, and its site restarts it.
        on_block = monitor.record_progress if call in _TRANSFER_CALLS else None
        body = await _read_body(request, MAX_BODY_BYTES, on_block)
        headers = {k: v for k, v in request.headers.items() if k not in _HOP_HEADERS}
        if call == _ACTIVATE:
            # Flower would refuse a restarted node for a minute, as still being online.
            deactivation = await asyncio.to_thread(self._register_node, site, public_key)
            await self._upstream.post(_DEACTIVATE, headers=headers, content=deactivation)
        deadline = time.monotonic() + _POLL_HOLD_S
        while True:
            poll_time = time.monotonic()
            response = await self._upstream.post(call, headers=headers, content=body)
            if not response.is_success:
                logger.debug("%s from site %s: HTTP %d.", call, site, response.status_code)
                break
            self._contacts.record_contact(site)
            if call == _ACTIVATE:
                monitor.record_activation()
                logger.info("Site %s connected.", site)
            is_empty_poll = call == _POLL and not response.content
            if not (
                is_empty_poll
                and await monitor.wait_for_message(request, arrival_time, poll_time, deadline)
            ):
                break
        return _forward_response(response, monitor)


def limit_send_buffer(listener: socket.socket) -> None:
    """Keep the kernel from queueing megabytes, which would hide a slow download's progress."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _SEND_BLOCK_BYTES)


def _forward_response(response: httpx.Response, monitor: NodeMonitor) -> Response:
    content, media_type = response.content, response.headers.get("content-type")
    if len(content) <= _SEND_BLOCK_BYTES:
        return Response(content, response.status_code, media_type=media_type)

    async def iter_blocks() -> AsyncIterator[bytes]:
        # The server asks for a block only when the connection has taken the previous ones.
        for offset in range(0, len(content), _SEND_BLOCK_BYTES):
            monitor.record_progress()
            yield content[offset : offset + _SEND_BLOCK_BYTES]

    headers = {"content-length": str(len(content))}
    return StreamingResponse(iter_blocks(), response.status_code, headers, media_type)


def _make_retry_response(request: Request, error: Exception) -> Response:
    """A SuperNode retries after a 503."""
    level = logging.DEBUG if isinstance(error, ClientDisconnect) else logging.WARNING
    logger.log(level, "Cannot serve %r: %r", request.url.path, error)
    return Response(status_code=503)


async def _read_body(
    request: Request, max_bytes: int, on_block: Callable[[], None] | None = None
) -> bytes:
    body = bytearray()
    async for block in request.stream():
        body += block
        if len(body) > max_bytes:
            raise _BodyTooLargeError
        if on_block:
            on_block()
    return bytes(body)
