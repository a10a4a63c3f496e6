"""Headless Chromium on the web page, watched for errors and for requests to other hosts.

The tests use it too.
"""

import contextlib
import shutil

_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_REPORT_VIOLATIONS = """addEventListener("securitypolicyviolation",
    (it) => console.error(`violated ${it.violatedDirective}: ${it.blockedURI} ${it.sample}`))"""
# Playwright's own waits poll slowly, or need the `eval` that the page's policy forbids.
_SETTLE = """async () => {
    const deadline = performance.now() + 120000;
    const loading = "main:empty, [aria-busy], progress, plot-box:empty";
    do {
        await new Promise((done) => setTimeout(done, 10));
        if (performance.now() > deadline) throw new Error("the page is still loading");
    } while (document.querySelector(loading));
}"""


def chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextlib.contextmanager
def running_browser():
    """The system's own Chromium. Playwright downloads none."""
    from playwright.sync_api import sync_playwright  # the other benchmarks run without it

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium(), args=_ARGUMENTS)


class Visit:
    """A fresh profile with one tab. `faults` collects what must not happen in any of its tabs."""

    def __init__(self, browser, url, **options):
        self.url, self.faults, self.requests = url, [], []
        self.context = browser.new_context(**options)
        self.context.add_init_script(_REPORT_VIOLATIONS)
        self.context.on("console", self._logged)
        self.context.on("weberror", lambda it: self.faults.append(f"uncaught: {it.error.stack}"))
        self.context.on("dialog", lambda it: (self.faults.append(f"dialog: {it.message}"), it.dismiss()))
        self.context.on("request", self._requested)
        self.page = self.context.new_page()

    def _logged(self, message):
        if message.type == "error":
            self.faults.append(f"console: {message.text} at {message.location['url']}")

    def _requested(self, request):
        self.requests.append(request.url)
        if not request.url.startswith((f"{self.url}/", "data:")):
            self.faults.append(f"another host: {request.url}")

    def expect_refusals(self, *statuses):
        """The console has a line for each answer that is not a success."""
        refused = [it for it in self.faults if any(f"status of {status}" in it for status in statuses)]
        assert refused
        self.faults[:] = [it for it in self.faults if it not in refused]

    def open(self, address):
        """Go to what follows the `#` in an address."""
        self.page.evaluate("document.querySelector('main')?.replaceChildren()")
        self.page.goto(f"{self.url}/#{address}")
        self.settle()

    def settle(self):
        """Wait until every panel has its data, and the charts have been drawn."""
        self.page.evaluate(_SETTLE)

    def close(self):
        self.context.close()
