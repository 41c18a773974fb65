"""Tiny wheels, in a folder that can also be served as an index on loopback."""

import base64
import contextlib
import http.server
import threading
import zipfile


def wheel(folder, name, version, *, requires=(), extras=(), files=None):
    """By default it has a module with `VERSION`, and a script of that name that prints it."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Provides-Extra: {extra}" for extra in extras),
        *(f"Requires-Dist: {each}" for each in requires),
    ]
    contents = files or {
        f"{module}/__init__.py": f"VERSION = {version!r}\ndef main(): print(VERSION)\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {module}:main\n",
    }
    contents = contents | {
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    contents[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*contents, f"{info}/RECORD"])
    path = folder / f"{module}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for file, text in contents.items():
            archive.writestr(file, text)
    return path


@contextlib.contextmanager
def served(folder, credentials):
    """Yields an index that wants `user:password`, with its `address` and the `paths` asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            name = self.path.strip("/").rpartition("/")[2]
            wheels = [file.name for file in folder.glob(f"{name.replace('-', '_')}-*.whl")]
            expected = f"Basic {base64.b64encode(credentials.encode()).decode()}"
            if self.headers["Authorization"] != expected:
                self.answer(401, b"")
            elif name.endswith(".whl"):
                self.answer(200, (folder / name).read_bytes())
            else:
                links = "".join(f'<a href="/simple/{each}">{each}</a>' for each in wheels)
                self.answer(200 if wheels else 404, f"<!DOCTYPE html>{links}".encode())

        do_HEAD = do_GET

        def do_CONNECT(self):
            """As a proxy, it notes where a client wanted to go, and takes it nowhere."""
            server.paths.append(self.path)
            self.answer(403, b"")

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128  # uv connects many times at once.

    with Server(("127.0.0.1", 0), Handler) as server:
        server.paths, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
