"""A real S3 server (moto's) in a process of its own on loopback."""

import socket
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass

import pytest

from support.commands import free_port


@dataclass
class S3Server:
    endpoint: str
    process: subprocess.Popen

    @property
    def filesystem(self):
        import s3fs

        return s3fs.S3FileSystem(endpoint_url=self.endpoint, use_listings_cache=False)

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.filesystem.mkdir(name)
        return f"s3://{name}"


@pytest.fixture(scope="session")
def s3():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                socket.create_connection(("127.0.0.1", port), 1).close()
                break
            except OSError:
                assert process.poll() is None and time.monotonic() < deadline, "moto's server did not start"
                time.sleep(0.1)
        yield S3Server(f"http://127.0.0.1:{port}", process)
    finally:
        process.kill()
        process.wait()
