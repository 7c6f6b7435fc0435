"""The HTML report in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from roadbench import runs
from roadbench.leaderboard import render, standings
from tests.records import MARKUP_NAMES, write_record

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")


@pytest.fixture
def open_report(tmp_path):
    """Open the report of the given runs. A script error, dialog, console message or external request fails the test."""
    with sync_playwright() as playwright:
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox does not start as root.
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, chromium_sandbox=not is_root, args=["--disable-quic"]
        )
        page, path, errors = browser.new_page(), tmp_path / "report.html", []

        def check_request(request):
            if not request.url.startswith(("data:", path.as_uri())):
                errors.append(request.url)

        def load_page(*directories):
            path.write_text(render(standings(directories), "html"), encoding="utf-8")
            page.goto(path.as_uri())
            return page

        page.on("request", check_request)
        for event_name in ("pageerror", "dialog", "console"):
            page.on(event_name, lambda event: errors.append(str(event)))
        yield load_page
        browser.close()
    assert errors == []


def test_report_sorts_tables_and_escapes_names(open_report, tmp_path):
    tile_id = "</script><script>alert(2)</script>"
    for index, name in enumerate(MARKUP_NAMES):
        write_record(tmp_path / "runs" / str(index), {tile_id: (9 - 2 * index) / 10}, name)
    page = open_report(tmp_path / "runs")
    method_cells, labels = page.locator("tbody td:nth-child(2)"), [f"{name} (cpu)" for name in MARKUP_NAMES]
    assert method_cells.all_inner_texts() == labels
    for expected in (labels, labels[::-1]):
        page.get_by_role("button", name="APLS").click()
        assert method_cells.all_inner_texts() == expected
    assert page.locator(".strips circle title").first.text_content() == f"{tile_id}: 90.0"
    assert "requires the runs' graph files" in page.locator(".viewer").inner_text()


def test_viewer_orders_tiles_by_score_and_draws_errors(open_report, trained, tmp_path):
    palis_directory, record = trained
    settings = {f"dataset.{key}": value for key, value in record.dataset.settings.items()}
    ridge_directory, _ = runs.run("ridge", "demo", settings=settings, device="cpu", out=tmp_path / "ridge")
    page = open_report(palis_directory, ridge_directory)
    (board,) = standings([palis_directory, ridge_directory]).boards
    score_sums = sum(run.tile_scores["apls"] for row in board.rows for run in row["runs"])
    expected = [f"{rank}. {record.dataset.split['test'][index]}" for rank, index in enumerate(score_sums.argsort(), 1)]
    assert page.locator(".tile option").all_inner_texts() == expected
    assert page.locator(".scatter .point").count() == 1  # Ridge does not train, so it has no training time.
    page.get_by_label("Cost", exact=True).select_option("predict_s")
    expected_counts = {"figure image": 2, ".scatter .point": 2, ".strips circle": 6}
    assert {selector: page.locator(selector).count() for selector in expected_counts} == expected_counts
    assert page.locator("figure path.false").evaluate_all("paths => paths.some(path => path.getTotalLength() > 10)")
    first_truth_path = page.locator("figure path.truth").first.get_attribute("d")
    page.get_by_label("Next tile").click()
    assert page.locator("figure path.truth").first.get_attribute("d") != first_truth_path
    page.get_by_label("truth").uncheck()
    assert page.locator("figure path.truth").count() == 0
    page.get_by_label("Cost", exact=True).select_option("parameters")
    assert page.locator(".scatter .point").count() == 1
