"""`site join` and `site configure`, with the coordinator's reply replaced."""

from datetime import timedelta
from types import SimpleNamespace

import pytest

from support.samples import write_classes
from wardround.simulation import compose
from wardround_client.config import SiteDirectory
from wardround_client.transport import enrolment
from wardround_server.directory import CoordinatorDirectory


@pytest.fixture
def requests(monkeypatch):
    sent = []

    def send_request(_directory, _config, request):
        sent.append(request)
        return SimpleNamespace(reply=SimpleNamespace(standing="enrolled"))

    monkeypatch.setattr(enrolment, "send_enrolment_request", send_request)
    for name in ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    return sent


@pytest.fixture
def join(tmp_path, command, requests):
    coordinator = CoordinatorDirectory.create(tmp_path / "coordinator", "127.0.0.1:9443")
    coordinator.invite("north", tmp_path / "invitation", timedelta(hours=1))
    write_classes(tmp_path / "data", "ab", {"": 2})
    return lambda *options: command(
        "site", "join", "invitation", "site", "--data", "data", *options
    )


@pytest.fixture
def site(tmp_path, join):
    assert join("--ignore-patient-ids", "--label", "a=normal")[0] == 0
    return SiteDirectory(tmp_path / "site")


def test_join_without_patients_does_not_spend_invitation(join, requests, tmp_path):
    status, printed = join()
    assert (status, requests, (tmp_path / "site").exists()) == (1, [], False)
    assert "4 of 4 images have no patient id" in printed


def test_join_with_undecodable_image_does_not_spend_invitation(join, requests, tmp_path):
    (tmp_path / "data" / "a" / "broken.png").touch()
    assert "broken.png" in join("--ignore-patient-ids")[1]
    assert requests == []


def test_join_with_proxy_in_environment_saves_it(join, monkeypatch, tmp_path):
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:3128")
    assert join("--evaluate-only")[0] == 0
    assert SiteDirectory(tmp_path / "site").read_config().proxy == "http://127.0.0.1:3128"


def test_configure_valid_options_are_merged_and_comments_kept(site, command):
    site.config.write_text(f"# Approved in May.\n{site.config.read_text()}")
    options = "--label", "b=", "--column", "patient=filename:1", "--use-patient-ids"
    status, printed = command("site", "configure", "site", *options)
    assert (status, "2 images, 1 classes and 2 patients" in printed) == (0, True)
    config = site.read_config()
    assert (config.labels, config.ignore_patient_ids) == ({"a": "normal", "b": ""}, False)
    assert site.config.read_text().startswith("# Approved in May.")


@pytest.mark.parametrize(
    "options",
    [
        *(["--use-patient-ids"], ["--reset"], ["--data", "absent"], ["--data", "site"]),
        *(["--column", "label=x"], ["--column", "colour=x"], ["--proxy", "x"], []),
    ],
)
def test_configure_invalid_options_change_nothing(site, command, options):
    before = site.config.read_bytes()
    assert command("site", "configure", "site", *options)[0] != 0
    assert site.config.read_bytes() == before


def test_configure_empty_proxy_removes_it(site, command):
    command("site", "configure", "site", "--proxy", "http://127.0.0.1:3128")
    assert site.read_config().proxy == "http://127.0.0.1:3128"
    command("site", "configure", "site", "--proxy", "")
    assert site.read_config().proxy is None


def test_provision_volumes_every_site_including_spare_can_join(tmp_path, command, requests):
    inboxes = [tmp_path / "inboxes" / f"site-{number}" for number in (1, 2, 3)]
    for directory in (*inboxes, tmp_path / "scratch"):
        directory.mkdir(parents=True)
    variables = {"DATA": str(write_classes(tmp_path / "data", "ab", {"": 3})), "TASKS": "a/b"}
    root, scratch = tmp_path / "coordinator", tmp_path / "scratch"
    compose.provision_volumes(variables, root, tmp_path / "inboxes", scratch)
    for inbox in inboxes:
        options = "--data", inbox / "data", *(inbox / "join-options").read_text().split()
        status, printed = command("site", "join", inbox / "invitation", inbox.name, *options)
        assert status == 0, printed
