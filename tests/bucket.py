"""A stand-in for Cloud Storage, on fsspec's in-memory file system.

`etils.epath` reaches it as the `gcs` file system. TensorStore, which writes Orbax's arrays, reaches
the same files through its own driver for GCS, by a server on the loopback address.
"""

import contextlib
import json
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import ClassVar
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem
from orbax.checkpoint._src.path import gcs_utils


class Bucket(MemoryFileSystem):
    """Folders exist only as prefixes of file names."""

    store: ClassVar = {}
    pseudo_dirs: ClassVar = [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def mkdir(self, path, *_, **__):
        pass

    def rmdir(self, path):
        pass

    def glob(self, path, **options):
        return [name.lstrip("/") for name in super().glob(path, **options)]


FILES, LOCK = Bucket(), threading.Lock()


class JsonApi(BaseHTTPRequestHandler):
    """The part of GCS's JSON API that TensorStore uses. An object's generation is its checksum."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        url, sent = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        query, (bucket, _, name) = (
            dict(parse_qsl(url.query)),
            url.path.split("/b/")[1].partition("/o"),
        )
        path = f"/{bucket}/{query.get('name') or unquote(name[1:])}"
        with LOCK:
            status, body, headers = self.act(path, query, sent)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    def act(self, path, query, sent):
        if path.endswith("/"):
            names = [
                stored
                for stored in list(FILES.store)
                if stored.startswith(path + query.get("prefix", ""))
            ]
            return 200, json.dumps({"items": list(map(described, names))}).encode(), {}
        generation = described(path)["generation"] if FILES.isfile(path) else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, b"", {}
        if self.command == "POST":
            FILES.pipe_file(path, sent)
        elif generation == "0":
            return 404, b"", {}
        elif self.command == "DELETE":
            FILES.rm_file(path)
            return 204, b"", {}
        elif query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        elif query.get("alt") == "media":
            data, headers = FILES.cat_file(path), {"x-goog-generation": generation}
            if not (span := self.headers["Range"]):
                return 200, data, headers
            first, last = span.removeprefix("bytes=").split("-")
            start = int(first) if first else len(data) - int(last)
            stop = min(int(last) + 1, len(data)) if first and last else len(data)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            return 206, data[start:stop], headers
        return 200, json.dumps(described(path)).encode(), {}

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


def described(path):
    data = FILES.cat_file(path)
    generation = str(1 + zlib.crc32(data))
    return {"name": path.split("/", 2)[2], "size": str(len(data)), "generation": generation}


@contextlib.contextmanager
def in_memory():
    """TensorStore reads its environment variables once, so a process can enter this only once."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), JsonApi) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        patch.setenv("TENSORSTORE_GCS_HTTP_URL", f"http://127.0.0.1:{server.server_port}")
        # With these, no library looks for credentials, or asks what kind of bucket it is.
        patch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "none")
        patch.setenv("TENSORSTORE_GCS_BACKEND", "gcs")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(gpath, "_is_tf_installed", lambda: False)
        patch.setattr(gcs_utils, "_get_bucket_info", lambda _: gcs_utils._BucketInfo())
        real = backend.fsspec_backend.fs
        patch.setattr(
            backend.fsspec_backend, "fs", lambda path: FILES if "gs://" in str(path) else real(path)
        )
        yield FILES
        server.shutdown()
