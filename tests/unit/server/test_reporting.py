"""Time estimates and the log file."""

import socket
from types import SimpleNamespace

import httpx
from starlette.applications import Starlette
from starlette.routing import Route

from wardround_common.protocol.commands import Progress
from wardround_server import http_server
from wardround_server.log_file import LOG_FILE, log_to_directory
from wardround_server.reporting import time_estimator


def test_time_estimator_extrapolates_step_and_plan(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(time_estimator, "time", clock)
    estimator = time_estimator.TimeEstimator(task_count=3)
    estimator.record_progress("north", Progress(done=20, total=100))
    assert estimator.estimate_plan_s() is None
    clock.now = 10
    estimator.record_progress("north", Progress(done=40, total=100))
    assert (estimator.estimate_step_s(), estimator.estimate_plan_s()) == (30, 30 + 2 * 40)
    estimator.end_job("north")
    estimator.record_task(50)
    clock.now = 15
    assert (estimator.estimate_step_s(), estimator.estimate_plan_s()) == (None, 45 + 50)


def test_serve_app_handler_error_is_logged_with_traceback(tmp_path):
    def raise_error(_):
        raise RuntimeError("handler bug")

    with (
        log_to_directory(tmp_path),
        socket.create_server(("127.0.0.1", 0)) as listener,
        http_server.serve_app(Starlette(routes=[Route("/", raise_error)]), listener),
    ):
        response = httpx.get(f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False)
    assert (response.status_code, "handler bug" in response.text) == (500, False)
    log_text = (tmp_path / LOG_FILE).read_text()
    assert "in raise_error" in log_text
    assert "RuntimeError: handler bug" in log_text
