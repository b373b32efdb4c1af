"""The dashboard's HTTP application: the live page, metrics and downloads."""

import ipaddress
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from markupsafe import Markup
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from wardround_server import http_server
from wardround_server.reporting.results import Results
from wardround_server.reporting.results_builder import build_results
from wardround_server.reporting.status import Status, read_status
from wardround_server.storage.history import open_history
from wardround_server.storage.ledger import Ledger
from wardround_server.storage.schema import Setup, TaskEntry
from wardround_server.views import outputs, pages, prometheus
from wardround_server.views.tables import TABLES

_MAX_EVENTS = 100
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'",
    "cache-control": "no-store",
}
_DOWNLOAD_PATHS = (
    *(outputs.MODEL_FILE, outputs.RESULTS_FILE, outputs.REPORT_FILE),
    *(f"{outputs.TABLES_DIRECTORY}/{name}.csv" for name in TABLES),
)
_SCRIPT_PATH = Path(__file__).with_name("templates") / "live.js"


@contextmanager
def serve_dashboard(
    directory: Path, listener: socket.socket, *, trusted: bool = False
) -> Iterator[str]:
    """Serve the dashboard of the run in `directory` on `listener`, and yield its URL.

    Requests need the token in that URL, unless `listener` is on loopback or `trusted` is set.
    """
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    is_local = trusted or address.is_loopback
    token = None if is_local else secrets.token_urlsafe(24)
    with http_server.serve_app(_Dashboard(directory, token).create_app(), listener):
        if is_local or address.is_unspecified:
            host = "localhost"
        elif address.version == 6:
            host = f"[{host}]"
        yield f"http://{host}:{port}/" + (f"?token={token}" if token else "")


def _get_version(status: Status) -> tuple[int, int]:
    return status.tasks_done, len(status.changes)


class _Dashboard:
    def __init__(self, directory: Path, token: str | None) -> None:
        self._directory, self._token = directory, token
        self._ledger = Ledger.open(directory)
        # Results change only with a committed task or a change of course, so these are the key.
        self._get_results = lru_cache(maxsize=1)(self._build_results)
        self._get_results(*_get_version(read_status(directory)))

    def create_app(self) -> Starlette:
        routes = [
            Route("/", self._serve_page),
            Route("/sections", self._serve_sections),
            Route("/live.js", lambda _: FileResponse(_SCRIPT_PATH, media_type="text/javascript")),
            Route("/status.json", self._serve_status),
            Route("/metrics", self._serve_metrics),
            Route("/models/task-{number:int}.safetensors", self._serve_model),
            Route("/models/rolled-back-{id:int}.safetensors", self._serve_rolled_back_model),
            *(Route(f"/{path}", self._serve_file) for path in _DOWNLOAD_PATHS),
        ]
        authorization = Middleware(BaseHTTPMiddleware, dispatch=self._authorize_request)
        return Starlette(routes=routes, middleware=[authorization])

    async def _authorize_request(
        self, request: Request, call_next: RequestResponseEndpoint
    ) -> Response:
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        token = request.query_params.get("token") or bearer or request.cookies.get("token", "")
        if self._token and not secrets.compare_digest(token.encode(), self._token.encode()):
            return Response("Invalid token. Open the full URL that the coordinator printed.", 401)
        # Without this check, any web page could read the dashboard by DNS rebinding.
        if not self._token and request.url.hostname not in _LOOPBACK_HOSTS:
            return Response("Invalid Host header. Open this page at localhost.", 403)
        response = await call_next(request)
        response.headers.update(_SECURITY_HEADERS)
        if self._token:
            response.set_cookie("token", self._token, httponly=True, samesite="strict")
        return response

    def _build_results(self, task_count: int, _change_count: int) -> tuple[Results | None, Markup]:
        """Return the results of the first `task_count` tasks, and their HTML."""
        setup, entries = self._ledger.read_setup(), self._ledger.read_tasks()[:task_count]
        if not (setup and entries):
            return None, Markup()
        results = build_results(setup, entries)
        return results, pages.render_results(setup, entries, results, live=True)

    def _render_sections(self, displayed_task_count: str | None = None) -> dict[str, Markup]:
        """Return HTML by element id, without the results if the browser already displays them."""
        status = read_status(self._directory)
        events = self._ledger.read_events(last=_MAX_EVENTS)[::-1]
        sections = pages.render_live_sections(status, events)
        version = "-".join(map(str, _get_version(status))).removesuffix("-0")
        if displayed_task_count != version:
            # The browser sends back the first data-tasks attribute that it finds.
            marker = Markup('<span data-tasks="{}" hidden></span>').format(version)
            sections["results"] = marker + self._get_results(*_get_version(status))[1]
        return sections

    def _serve_page(self, _: Request) -> Response:
        return HTMLResponse(pages.render_page(self._render_sections(), live=True))

    def _serve_sections(self, request: Request) -> Response:
        return JSONResponse(self._render_sections(request.query_params.get("task_count")))

    def _serve_status(self, _: Request) -> Response:
        return JSONResponse(read_status(self._directory).model_dump())

    def _serve_metrics(self, _: Request) -> Response:
        status = read_status(self._directory)
        text = prometheus.render_metrics(status, self._get_results(*_get_version(status))[0])
        return Response(text, media_type="text/plain; version=0.0.4")

    def _serve_model(self, request: Request) -> Response:
        setup = self._ledger.read_setup()
        entry = self._ledger.read_task(request.path_params["number"])
        return self._send_model(setup, entry) if setup and entry else Response(status_code=404)

    def _serve_rolled_back_model(self, request: Request) -> Response:
        if not self._ledger.has_history():
            return Response(status_code=404)
        with open_history(self._ledger) as history:
            found = history.read_rolled_back_task(request.path_params["id"])
        return self._send_model(*found) if found else Response(status_code=404)

    def _send_model(self, setup: Setup, entry: TaskEntry) -> Response:
        content = outputs.build_model_file(self._ledger, setup, entry).encode()
        return Response(content, media_type="application/octet-stream")

    def _serve_file(self, request: Request) -> Response:
        path = self._directory / request.url.path.lstrip("/")
        return FileResponse(path, filename=path.name) if path.exists() else Response(None, 404)
