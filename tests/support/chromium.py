"""Headless Chromium, which can reach only this machine."""

import os
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.servers import binary

expect.set_options(timeout=30_000)
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=binary("chromium", "chromium"), args=_QUIET
        )


def fits(page, name):
    """On a phone and on a desktop. SAGAS_SCREENSHOTS names a folder for a picture of each."""
    for width in (375, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("SAGAS_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)
