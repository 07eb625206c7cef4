import contextlib
import shutil

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def open_page(**options):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(**options)
        browser.close()
