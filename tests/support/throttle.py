"""A slow link in front of a server on loopback."""

import contextlib
import socket
import socketserver
import threading
import time
from urllib.parse import urlsplit


@contextlib.contextmanager
def throttled(endpoint, bytes_a_second):
    """Yield an endpoint whose answers, over all connections together, come at this rate."""
    upstream, link = urlsplit(endpoint), threading.Lock()

    def copy(source, target, rate):
        with contextlib.suppress(OSError):
            while block := source.recv(4096):
                if rate:
                    with link:
                        time.sleep(len(block) / rate)
                target.sendall(block)
            target.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((upstream.hostname, upstream.port)) as server:
                threading.Thread(target=copy, args=(self.request, server, None), daemon=True).start()
                copy(server, self.request, bytes_a_second)

    class Proxy(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 64

    with Proxy(("127.0.0.1", 0), Relay) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}"
        finally:
            proxy.shutdown()
