"""Headless Chromium that can reach only this machine."""

import os
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.servers import binary

expect.set_options(timeout=30_000)
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-software-rasterizer",
    # Each window would load its hidden address bar as web pages, which is most of its cost.
    # This replaces Playwright's own list, so the second line repeats what matters of that.
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess,"
    "HttpsUpgrades,MediaRouter,OptimizationHints,PaintHolding,RenderDocument,Translate",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def launched():
    # A test's own TMPDIR is too long for the path of Chromium's socket.
    env = {name: value for name, value in os.environ.items() if name != "TMPDIR"}
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=binary("chromium", "chromium"), args=_QUIET, env=env
        )


@contextmanager
def new_page():
    """A script's error, or an alert that a hostile key opens, fails the test."""
    with launched() as browser:
        page = browser.new_page()
        complaints = []
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("dialog", lambda dialog: complaints.append(dialog))
        yield page
        assert complaints == []


def check_fits(page, name):
    """On a phone and a desktop. SAGAS_SCREENSHOTS names a folder for pictures of both."""
    for width in (375, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        if folder := os.environ.get("SAGAS_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
