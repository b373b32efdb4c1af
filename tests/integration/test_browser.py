"""The dashboard in Chromium. Set SCREENSHOTS to a directory to save a screenshot of each state."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.browser

MARKUP_NAME = "<img src=x>"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.errors, page.requests = [], []
        page.on("console", lambda line: line.type == "error" and page.errors.append(line.text))
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("request", lambda request: page.requests.append(request.url))
        expect.set_options(timeout=300_000)
        yield page
        browser.close()


def check_layout(page, state):
    """Assert that the page has no horizontal overflow at phone and laptop widths."""
    for width, scheme in ((390, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if directory := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(directory, f"{state}-{scheme}.png"), full_page=True)


def test_dashboard_follows_run_through_failure_and_killed_site(page, federation, images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    for directory in list(data.glob("*/a")):
        directory.rename(directory.with_name(MARKUP_NAME))
    tasks = (("north", [MARKUP_NAME, "b"]), ("south", "bcd"))
    federation.init().write_plan(*tasks, epochs=150, settings={"learning_rate": 1e30})
    coordinator = federation.start("coordinator", "--stay")
    url = re.search(r"http://\S+", federation.read_output("coordinator"))[0]
    page.goto(url)
    heading, north = page.locator("h1"), page.locator("#sites tr", has_text="north")
    expect(heading).to_have_text("waiting")
    expect(north).to_contain_text("wardround coordinator invite")
    check_layout(page, "waiting")

    for site, _ in tasks:
        federation.join(site, data)
        federation.start(site)
    expect(heading).to_have_text("failed")
    expect(north).to_contain_text(re.compile("failed.*Lower learning_rate", re.S))
    check_layout(page, "failed")

    federation.write_plan(*tasks, epochs=150)
    expect(page.locator("#losses figure")).to_contain_text(["turns"])
    expect(north).to_contain_text(re.compile(r"epoch \d+ of 150"))
    check_layout(page, "training")
    federation.processes["north"].kill()
    expect(north).to_contain_text(re.compile("lost.*wardround site check", re.S), timeout=60_000)
    check_layout(page, "lost")

    federation.start("north")
    expect(page.locator("#matrix tbody tr")).to_have_count(2)
    page.locator("#loss-curves summary").click()
    check_layout(page, "second-task")
    expect(heading).to_have_text("finished")
    expect(page.locator("#matrix tbody tr")).to_have_count(3)
    expect(page.locator("#loss-curves")).to_have_attribute("open", "")
    expect(page.locator("#card")).to_contain_text(MARKUP_NAME)
    with page.expect_download() as download:
        page.get_by_role("link", name="Model").last.click()
    assert (
        download.value.path().read_bytes()
        == (tmp_path / "south" / "model.safetensors").read_bytes()
    )
    check_layout(page, "finished")
    assert page.locator("#summary").bounding_box()["y"] < heading.bounding_box()["y"]
    page.locator("nav").get_by_role("link", name="Methods").click()
    expect(page.locator("#methods h2")).to_be_in_viewport()
    expect(page.locator("nav")).to_be_in_viewport()
    assert page.errors == []
    assert all(request.startswith(url) for request in page.requests)

    coordinator.kill()
    expect(page.locator("#stale")).to_be_visible()
    check_layout(page, "stale")
    report = (federation.coordinator / "report.html").as_uri()
    page.goto(report)
    page.errors.clear()
    page.requests.clear()
    page.reload()
    expect(page.locator("#card")).to_contain_text(MARKUP_NAME)
    check_layout(page, "report")
    assert (page.errors, page.requests) == ([], [report])
