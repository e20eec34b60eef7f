"""The real `tallystick serve`, in a process of its own."""

import re
import subprocess
import sys
from contextlib import closing, contextmanager

import httpx

from tallystick import Log, Recorder
from tallystick.home import Home
from tallystick.log.tokens import Tokens

PROTOBUF, JSON = "application/x-protobuf", "application/json"


class Collector:
    def __init__(self, folder, **settings):
        self.folder, self.port = folder, 0
        with Log.init(folder / "home", **settings) as self.log:
            self.home, self.secret = self.log.home, self.log.secrets.shared.to_text()
        self.ingest, self.read = self.token("ingest"), self.token("read")

    def token(self, *scopes, tenant=None):
        with closing(Tokens(Home(self.home))) as tokens:
            return tokens.create(scopes, tenant=tenant)[0]

    @contextmanager
    def running(self, *options, before=(), verify=True):
        """Started again, it has the same port."""
        words = ["serve", "--port", self.port, "--home", self.home, *options]
        command = [*before, sys.executable, "-m", "tallystick", *map(str, words)]
        with (
            (self.folder / "stderr").open("ab") as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as self.process,
        ):
            try:
                self.announced = ""
                while "TALLYSTICK_SECRET" not in self.announced:
                    self.announced += (line := self.process.stdout.readline())
                    assert line, self.errors()
                self.url, self.port = re.search(r"http[^\s,]+:(\d+)", self.announced).group(0, 1)
                with httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=verify) as self.client:
                    yield self
            finally:
                self.process.terminate()
        assert "Traceback" not in self.errors()

    def errors(self):
        return (self.folder / "stderr").read_text()

    def export(self, body, kind=PROTOBUF, token=None, path="/v1/traces", **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.client.post(
            path, content=body, headers=bearer(token or self.ingest) | {"content-type": kind} | named
        )

    def get(self, path, token=None, **query):
        return self.client.get(path, params=query, headers=bearer(token or self.read))

    def recorder(self, name="agent", token=None, **options):
        """With a home of its own, as on another machine."""
        return Recorder(self.folder / name, url=self.url, token=token or self.ingest, secret=self.secret, **options)


def bearer(token):
    return {"authorization": f"Bearer {token}"}
