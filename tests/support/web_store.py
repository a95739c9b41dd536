"""A web server on loopback that serves a folder by range, counts what it sends, and can be taken down."""

import contextlib
import functools
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.server.down:
            self.server.refused += 1
            self.send_error(503)
        elif not span or not self.server.serves_ranges:
            super().do_GET()
        else:
            with open(self.translate_path(self.path), "rb") as file:
                file.seek(int(span[1]))
                content = file.read(int(span[2]) + 1 - int(span[1]))
            self.server.sent.append(len(content))
            self.send_response(206)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    down, refused, serves_ranges = False, 0, True


@contextlib.contextmanager
def web_store(folder):
    with _Server(("127.0.0.1", 0), functools.partial(_Handler, directory=str(folder))) as server:
        server.url, server.sent = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
