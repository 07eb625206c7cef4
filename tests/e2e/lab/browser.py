import contextlib
import shutil

from playwright.sync_api import sync_playwright

_QUIET = "--host-resolver-rules=MAP *.googleapis.com ~NOTFOUND, MAP *.google.com ~NOTFOUND"


@contextlib.contextmanager
def open_page(**options):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[_QUIET])
        yield browser.new_page(**options)
        browser.close()
