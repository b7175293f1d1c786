"""Drives a page in headless Chromium, through the DevTools protocol on its standard streams."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest

# It can look up no host, so it stays off the network. Its sandbox does not start for root, as in CI.
_FLAGS = [
    *("--headless", "--remote-debugging-pipe", "--no-sandbox", "--no-first-run", "--disable-gpu"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"),
]


class Page:
    def __init__(self, browser, path):
        self._browser, self._session, self.requests = browser, {}, []
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        self.send("Network.enable")
        self.send("Page.navigate", url=path.as_uri())
        self.wait_until("document.readyState == 'complete'")

    def send(self, method, **parameters):
        message = {"id": 1, "method": method, "params": parameters, **self._session}
        self._browser.stdin.write(json.dumps(message).encode() + b"\0")
        self._browser.stdin.flush()
        while "id" not in (reply := self._receive()):
            if reply["method"] == "Network.requestWillBeSent":
                self.requests.append(reply["params"]["request"]["url"])
        return reply["result"]

    def _receive(self):
        return json.loads(b"".join(iter(lambda: self._browser.stdout.read(1) or b"\0", b"\0")))

    def evaluate(self, script):
        return self.send("Runtime.evaluate", expression=script, returnByValue=True)["result"]["value"]

    def wait_until(self, condition):
        script = f"new Promise(done => setInterval(() => ({condition}) && done(), 20))"
        self.send("Runtime.evaluate", expression=script, awaitPromise=True)

    def pick(self, input_id, path):
        found = self.send("Runtime.evaluate", expression=f"document.getElementById('{input_id}')")["result"]
        self.send("DOM.setFileInputFiles", files=[str(path)], objectId=found["objectId"])


@contextmanager
def opened(path, profile):
    """The page in a browser of its own, which ends after two minutes at the latest."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    shell = ["sh", "-c", 'exec timeout 120 chromium "$@" 3<&0 4>&1 1>&2', "sh"]
    command = [*shell, *_FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as browser:
        yield Page(browser, path)  # the browser ends when its pipe closes
