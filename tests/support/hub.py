"""A Hub of our own on loopback, which may lack routes or fail as mirrors do."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT = "a" * 40
PAGE = 2  # files in each page of a listing


class Handler(BaseHTTPRequestHandler):
    """Every repository holds the server's folder. `org/gated` lists its files and gives none.
    The server's `statuses` replace the answer to any path that contains their key.
    """

    def do_GET(self):
        status, headers, body = self._answer(*self.path.partition("?")[::2])
        self.send_response(status)
        usual = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in (usual | headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self, path, query):
        server, folder = self.server, self.server.folder
        files = sorted(str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_file())
        if status := next((x for key, x in server.statuses.items() if key in path), None):
            return status, {}, b""
        if "/tree/" in path:
            start = int(query.partition("cursor=")[2] or 0)
            listed = [{"type": "file", "path": x, "size": 1, "oid": COMMIT} for x in files]
            link = {"Link": f'<{server.url}{path}?cursor={start + PAGE}>; rel="next"'}
            return (
                200,
                link if files[start + PAGE :] else {},
                json.dumps(listed[start:][:PAGE]).encode(),
            )
        if path.startswith("/api/"):
            siblings = [{"rfilename": x} for x in files] if server.has_siblings else None
            return (
                200,
                {},
                json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode(),
            )
        if path.startswith("/org/gated/"):
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if (name := path.split("/", 5)[5]) not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {}, (folder / name).read_bytes()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
        server.statuses, server.has_siblings = {}, False
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        try:
            yield server
        finally:
            server.shutdown()
