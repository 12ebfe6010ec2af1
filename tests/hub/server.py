"""As much of the Hub as the real client needs to push and to load, on 127.0.0.1."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

TOKEN = "hf_made_up_for_the_tests"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.blobs, self.calls = {}, {}, {}, []
        self.hang_up_on = None  # a part of a path
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def commit_of(self, repo):
        return hashlib.sha1(repr(sorted(self.repos[repo].items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.path.partition("?")[0]
        self.server.calls.append(f"{self.command} {path}")
        if self.server.hang_up_on and self.server.hang_up_on in path:
            return None
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": f"Refused: {self.headers.get('Authorization')}"}, 401)
        for pattern, route in ROUTES.items():
            if match := re.fullmatch(pattern.replace("REPO", r"([\w.-]+/[\w.-]+?)"), path):
                if "REPO" in pattern and match[1] not in self.server.repos:
                    return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
                return route(self, self.server, body, *match.groups())
        return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def log_message(self, *args):
        pass

    def reply(self, value, status=200, headers=None):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(text))
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    def create(self, hub, body):
        given = json.loads(body)
        repo = f"{given.get('organization') or 'me'}/{given['name']}"
        status = 409 if repo in hub.repos else 200
        hub.repos.setdefault(repo, {})
        hub.private.setdefault(repo, bool(given.get("private")) or given.get("visibility") == "private")
        self.reply({"url": f"{hub.url}/{repo}"}, status)

    def validate(self, hub, body):
        yaml.safe_load(json.loads(body)["content"].partition("---\n")[2].partition("\n---\n")[0])
        self.reply({})

    def preupload(self, hub, body, repo):
        modes = {
            f["path"]: "lfs" if f["path"].endswith(".safetensors") else "regular" for f in json.loads(body)["files"]
        }
        self.reply({"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]})

    def batch(self, hub, body, repo):
        objects = json.loads(body)["objects"]
        for item in (item for item in objects if item["oid"] not in hub.blobs):
            item["actions"] = {"upload": {"href": f"{hub.url}/blobs/{item['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def put(self, hub, body, oid):
        assert hashlib.sha256(body).hexdigest() == oid
        hub.blobs[oid] = body
        self.reply({})

    def commit(self, hub, body, repo):
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del hub.repos[repo][value["path"]]
            elif kind != "header":
                hub.repos[repo][value["path"]] = (
                    hub.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                )
        self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{hub.commit_of(repo)}", "commitOid": hub.commit_of(repo)})

    def info(self, hub, body, repo):
        siblings = [{"rfilename": name} for name in hub.repos[repo]]
        self.reply({"id": repo, "sha": hub.commit_of(repo), "private": hub.private[repo], "siblings": siblings})

    def tree(self, hub, body, repo, folder):
        files = {} if folder else hub.repos[repo]
        self.reply(
            [{"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for n, d in files.items()]
        )

    def resolve(self, hub, body, repo, name):
        data, headers = hub.repos[repo].get(name), {"X-Repo-Commit": hub.commit_of(repo)}
        if data is None:
            return self.reply({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        return self.reply(data, 200, headers | {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'})


ROUTES = {
    "/api/repos/create": Handler.create,
    "/api/validate-yaml": Handler.validate,
    r"/api/models/REPO/preupload/\w+": Handler.preupload,
    r"/REPO\.git/info/lfs/objects/batch": Handler.batch,
    r"/blobs/(\w+)": Handler.put,
    r"/api/models/REPO/commit/\w+": Handler.commit,
    r"/api/models/REPO(?:/revision/\w+)?": Handler.info,
    r"/api/models/REPO/tree/\w+(.*)": Handler.tree,
    r"/REPO/resolve/\w+/(.+)": Handler.resolve,
}
