"""Real images and containers. BASE_IMAGE names a local base image if none can be pulled."""

import json
import os
import secrets
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import tomli_w

from support.samples import TINY, make_plan_keys, wait_until, write_classes
from wardround_common.runtime.processes import find_free_ports

pytestmark = pytest.mark.docker

ROOT = Path(__file__).parents[2]
SITES = ("site-1", "site-2", "site-3")
IMAGE = "wardround:test"


def run_docker(*arguments, check=True, **options):
    result = subprocess.run(
        ["docker", *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert not (check and result.returncode), result.stdout[-3000:] + result.stderr[-3000:]
    return result


@contextmanager
def open_project(*files, **variables):
    name = f"wardround-test-{secrets.token_hex(3)}"
    environment = {
        **os.environ,
        "WARDROUND_IMAGE": IMAGE,
        **{k: str(v) for k, v in variables.items()},
    }
    prefix = ["compose", "-p", name, *(part for file in files for part in ("-f", file))]

    def run_compose(*arguments, check=True, **overrides):
        return run_docker(*prefix, *arguments, check=check, cwd=ROOT, env=environment | overrides)

    try:
        yield run_compose
    finally:
        print(run_compose("logs", check=False).stdout[-20_000:])
        run_compose("down", "--volumes", "--timeout", "1")


def inspect_container(compose, service):
    return json.loads(run_docker("inspect", compose("ps", "-q", service).stdout.strip()).stdout)[0]


def get_status(compose):
    command = ["wardround", "coordinator", "status", "/coordinator", "--json"]
    status = json.loads(compose("exec", "-T", "coordinator", *command).stdout)
    assert status["state"] != "failed", status
    return status


def can_connect(compose, service, host, port):
    code = f"import socket; socket.create_connection(({host!r}, {port}), 3)"
    return not compose("exec", "-T", service, "python", "-c", code, check=False).returncode


def test_compose_up_isolates_sites_and_resumes_after_down(tmp_path):
    (tmp_path / "plan.toml").write_text(tomli_w.dumps(TINY))
    (port,) = find_free_ports(1)

    def fetch_json(path):
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/{path}", trust_env=False).json()
        return {}

    with open_project(WARDROUND_PLAN=tmp_path / "plan.toml", WARDROUND_PORT=port) as compose:
        compose("up", "--detach")
        wait_until(lambda: fetch_json("status.json").get("tasks_done"), 300)
        compose("down")
        compose("up", "--detach")
        wait_until(lambda: fetch_json("status.json").get("state") == "finished", 300)
        results = fetch_json("results.json")
        assert (results["tasks_done"], results["synthetic"]) == (3, True)
        log = compose(
            "exec", "-T", "coordinator", "wardround", "coordinator", "log", "/coordinator"
        )
        assert log.stdout.count("Task 1 at site-1") == 1
        assert log.stdout.count("enrolled") == 3

        for service in ("coordinator", *SITES):
            wait_until(
                lambda s=service: (
                    inspect_container(compose, s)["State"]["Health"]["Status"] == "healthy"
                )
            )
            assert compose("exec", "-T", service, "id", "-u").stdout.strip() == "10001"
        containers = [inspect_container(compose, service) for service in ("coordinator", *SITES)]
        volumes = [mount["Name"] for c in containers for mount in c["Mounts"] if "Name" in mount]
        assert len(volumes) == len(set(volumes)) == 7
        assert all(len(c["NetworkSettings"]["Networks"]) == 1 for c in containers[1:])
        networks = [c["NetworkSettings"]["Networks"] for c in containers[1:]]
        assert len({name for network in networks for name in network}) == 3
        assert can_connect(compose, "site-1", "coordinator", 9443)
        assert not can_connect(compose, "site-1", "coordinator", port)

        compose("down")
        changed = compose("run", "--rm", "provision", check=False, WARDROUND_METHOD="frozen")
        assert "docker compose down --volumes" in changed.stdout + changed.stderr


def test_deploy_compose_files_run_coordinator_and_site(tmp_path):
    data, exchange = write_classes(tmp_path / "data", "ab"), tmp_path / "exchange"
    exchange.mkdir()
    os.chown(exchange, 10001, 10001)
    (exchange / "plan.toml").write_text(tomli_w.dumps(make_plan_keys(("north", "ab"), **TINY)))
    with open_project() as compose:
        compose("build", "provision")
    # Both join one test network, in place of the internet.
    network, link = f"wardround-test-{secrets.token_hex(3)}", tmp_path / "link.yml"
    link.write_text(json.dumps({"networks": {"default": {"name": network, "external": True}}}))
    dashboard, port = find_free_ports(2)
    variables = {
        "WARDROUND_EXCHANGE": exchange,
        "WARDROUND_PORT": dashboard,
        "WARDROUND_SITES_PORT": port,
    }
    run_docker("network", "create", network)
    try:
        with (
            open_project("deploy/compose.coordinator.yml", link, **variables) as coordinator,
            open_project("deploy/compose.site.yml", link, WARDROUND_DATA=data) as site,
        ):
            run = ["run", "--rm", "coordinator", "coordinator"]
            coordinator(*run, "init", "/coordinator", "--address", f"coordinator:{port}")
            coordinator(
                *run, "invite", "/coordinator", "north", "--out", "/exchange/north.invitation"
            )
            coordinator("up", "--detach", "--wait")
            run = [
                "run",
                "--rm",
                "-v",
                f"{exchange}/north.invitation:/invitation:ro",
                "site",
                "site",
            ]
            site(*run, "join", "/invitation", "/site", "--data", "/data", "--ignore-patient-ids")
            site(*run, "check", "/site")
            site("up", "--detach", "--wait")
            wait_until(lambda: get_status(coordinator)["state"] == "finished", 200)
    finally:
        run_docker("network", "rm", network)


@pytest.mark.parametrize(
    "files",
    [
        ("docker-compose.yml", "docker-compose.gpu.yml"),
        ("deploy/compose.site.yml", "deploy/compose.site-gpu.yml"),
    ],
)
def test_gpu_override_applies_to_every_site(files, tmp_path):
    with open_project(*files, WARDROUND_DATA=tmp_path) as compose:
        services = json.loads(compose("config", "--format", "json").stdout)["services"]
    with_gpu = {name for name, service in services.items() if "nvidia" in json.dumps(service)}
    assert with_gpu == {name for name in services if name.startswith("site")}


@pytest.mark.parametrize("role", ["site", "coordinator"])
@pytest.mark.parametrize("path", ["./scans", "scans", "/data/scans"])
def test_deploy_compose_path_resolves_against_working_directory(role, path, tmp_path):
    variables = {"PWD": str(tmp_path), "WARDROUND_DATA": path, "WARDROUND_EXCHANGE": path}
    arguments = ["compose", "-f", ROOT / f"deploy/compose.{role}.yml", "config", "--format", "json"]
    config = json.loads(run_docker(*arguments, cwd=tmp_path, env=os.environ | variables).stdout)
    mounts = {mount["type"]: mount for mount in config["services"][role]["volumes"]}
    assert mounts["bind"]["source"] == str(tmp_path / path)
    assert mounts["bind"].get("read_only", False) == (role == "site")
    assert mounts["volume"]["target"] == f"/{role}"
