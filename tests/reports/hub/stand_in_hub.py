"""The routes of the Hub that a push needs, on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.created, self.tokens, self.commits = {}, [], set(), 0
        self.private = None
        """The visibility of the repository, once it exists."""
        self.refusals = {}
        """Status codes, by a word in the route."""
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if "/tree/" in self.path and self.server.files:
            self.answer(200, [{"type": "file", "path": path, "size": 0, "oid": "0"} for path in self.server.files])
        elif self.path.startswith("/api/models/") and self.path.count("/") == 4 and self.server.private is not None:
            self.answer(200, {"id": "someone/model", "private": self.server.private})
        else:
            self.answer(404, {"error": "not found"})

    def do_HEAD(self):
        self.send_error(404)

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hub.tokens.add(self.headers.get("Authorization"))
        if status := next((status for word, status in hub.refusals.items() if word in self.path), None):
            self.answer(status, {"error": "refused", "errors": [{"message": "license is not allowed"}]})
        elif self.path == "/api/repos/create":
            hub.created.append(request := json.loads(body))
            if hub.private is None:
                hub.private = bool(request.get("private") or request.get("visibility") == "private")
            self.answer(200, {"url": f"{hub.url}/{request.get('organization') or 'someone'}/{request['name']}"})
        elif "/preupload/" in self.path:
            self.answer(
                200,
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for f in json.loads(body)["files"]
                    ]
                },
            )
        elif "/commit/" in self.path:
            entries = [entry["value"] for entry in map(json.loads, body.splitlines()) if entry["key"] == "file"]
            hub.files |= {entry["path"]: base64.b64decode(entry["content"]) for entry in entries}
            for entry in map(json.loads, body.splitlines()):
                if entry["key"] == "deletedFile":
                    del hub.files[entry["value"]["path"]]
            hub.commits += 1
            self.answer(200, {"commitUrl": f"{hub.url}/someone/model/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.answer(200, {})
