"""The console in headless Chromium."""

import json
import shutil

import pytest

from browsing import MARKUP, shop_console
from support import tallystick

QUIET = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on the PATH")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium, args=QUIET) as opened:
        yield opened


@pytest.fixture(scope="module")
def console(browser, tmp_path_factory):
    with shop_console(tmp_path_factory.mktemp("console")) as running:
        yield running


def sign_in(page, console, path="/console"):
    page.goto(console.url + path)
    page.get_by_label("Token").fill(console.read)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def tab_to(page, selector):
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.locator(f"{selector}:focus-visible").count():
            return
    raise AssertionError(f"the keyboard does not reach {selector}")


def test_by_keyboard_and_with_no_script_from_sign_in_to_a_bundle_that_verifies(browser, console, tmp_path):
    run, asked = console.runs.good, []
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.on("request", lambda request: asked.append(request.url))
        sign_in(page, console)
        (cookie,) = context.cookies()
        assert (page.inner_text("h1"), cookie["sameSite"], cookie["httpOnly"]) == ("Overview", "Strict", True)

        tab_to(page, "[name=id]")
        page.keyboard.type(run.order)
        tab_to(page, "[name=tenant]")
        page.keyboard.type(run.tenant)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        tab_to(page, ".runs a")
        with page.expect_navigation():
            page.keyboard.press("Enter")
        assert page.url == f"{console.url}/console/runs/{run.id}"
        assert page.locator("[data-state=holds]").count() == 6

        tab_to(page, "a[href$=bundle]")
        with page.expect_download() as download:
            page.keyboard.press("Enter")
        download.value.save_as(saved := tmp_path / download.value.suggested_filename)
        tab_to(page, ".model summary")
        page.keyboard.press("Enter")
        assert "input_tokens" in page.inner_text(".model[open]")

        with page.expect_navigation():
            page.get_by_role("button", name="Sign out").click()
        assert (page.inner_text("h1"), context.cookies()) == ("Sign in", [])

    assert all(url.startswith(f"{console.url}/") and "CANARY" not in url for url in asked)
    (tmp_path / "trust.json").write_text(tallystick("keys", "export", "--home", console.home).out)
    verdict = json.loads(tallystick("verify", saved, "--trust", tmp_path / "trust.json", "--json").out)
    assert (saved.name, verdict["ok"], verdict["intact"]) == (f"bundle-{run.id}.json", True, True)


def test_from_a_figure_through_filters_and_pages(browser, console):
    with browser.new_context() as context:
        page = context.new_page()
        sign_in(page, console)
        page.get_by_role("link", name="1 mismatched").click()
        page.wait_for_url("**figure=postcondition*")
        assert page.locator(".runs a").all_inner_texts() == [console.runs.differing.id[:8]]
        page.get_by_label("Show").select_option(label="Not completed")
        page.get_by_role("button", name="Apply").click()
        page.wait_for_url("**figure=runs_not_completed*")
        assert page.locator(".runs a").count() == 50
        page.get_by_role("link", name="Older").click()
        page.wait_for_url("**after=*")
        assert page.locator(".runs a").last.inner_text() == console.runs.denied.id[:8]


def test_every_page_fits_a_phone_follows_the_theme_and_keeps_to_its_policy(browser, console):
    complaints, backgrounds = [], set()
    runs = [f"/runs/{run}" for run in (console.runs.forged.id, console.runs.lost.id, console.observed)]
    with browser.new_context(viewport={"width": 375, "height": 700}) as context:
        page = context.new_page()
        sign_in(page, console, "/console/log")
        assert MARKUP[:-1] in page.inner_text("main")
        page.on("console", lambda message: complaints.append(message.text))
        for path in ("", "/runs", "/search", "/log", *runs):
            page.goto(f"{console.url}/console{path}")
            assert page.evaluate("document.documentElement.scrollWidth") == 375, path
            assert page.locator("script, main img").count() == 0
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert (complaints, len(backgrounds)) == ([], 2)
