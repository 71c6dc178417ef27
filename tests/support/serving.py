"""A real server process on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from .checkpoints import TINY

HI = [{"role": "user", "content": "hi"}]
OURO, OURO_LENGTH = TINY / "ouro", 128


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


class Client:
    def __init__(self, url):
        self.url, self.port = url, urllib.parse.urlsplit(url).port
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def is_healthy(self):
        try:
            return self.fetch("/health")[0] == 200
        except OSError:
            return False

    def complete(self, prompt, stream=False, **body):
        return self.client.completions.create(
            model="m", prompt=prompt, stream=stream, extra_body={"temperature": 0} | body
        )

    def chat(self, messages=HI, stream=False, **body):
        return self.client.chat.completions.create(
            model="m", messages=messages, stream=stream, extra_body={"temperature": 0} | body
        )

    def fetch(self, path, body=None, method=None, **headers):
        """The status, the headers and the body, for what the client would not send or show."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | headers
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read().decode()

    def json(self, path, body=None):
        status, _, text = self.fetch(path, body)
        assert status == 200, text
        return json.loads(text)

    def send(self, path, body):
        """A connection whose answer nobody reads."""
        data = json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name):
        families = text_string_to_metric_families(self.fetch("/metrics")[2])
        found = [x.value for f in families for x in f.samples if x.name.partition(":")[2] == name]
        assert found, name
        return sum(found)

    def wait_until_idle(self):
        gauges = (
            "num_requests_running",
            "num_requests_waiting",
            "kv_cache_usage_perc",
            "swap_bytes",
        )
        wait_for(lambda: not any(map(self.metric, gauges)))


class Server(Client):
    def __init__(self, model, *flags, env=None, until="Serving"):
        """`model` is served as "m", unless it is a list of the command's first words."""
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        models = model if isinstance(model, list) else [model, "--served-model-name", "m"]
        command = ["serve", *models, *flags]
        command += [] if "--port" in flags else ["--port", 0]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "samebits", *map(str, command)],
                stderr=log,
                env=os.environ | (env or {}),
            )
        announced = re.compile(rf'{until}.* at ([^\s"]+)[\s"]')
        wait_for(lambda: announced.search(self.log) or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.log
        super().__init__(announced.search(self.log)[1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(120)
        finally:
            self.process.kill()
            self.client.close()
            self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def engine_pid(self):
        return int(re.search(r"engine is process (\d+)", self.log)[1])


def small_ouro_server():
    """A server of the tiny looped model, with a cache of only 192 tokens."""
    small = ["--block-size", 4, "--num-blocks", 48, "--max-model-len", OURO_LENGTH]
    return Server(OURO, *small, "--kv-cache-dtype", "float32")
