"""What object stores say of a file, and keys that change under a job."""

import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from longstride.data.base.redaction import redact
from longstride.data.base.storage import Folder, stamp_of

EARLY, LATE = (datetime(2026, month, 1, tzinfo=UTC) for month in (1, 2))


def azure(md5):
    return {"content_settings": {"content_md5": md5 and bytearray(md5)}}


@pytest.mark.parametrize(
    ("info", "new_metadata", "new_bytes"),
    [
        ({"ETag": '"a"', "LastModified": EARLY}, {"LastModified": LATE}, {"ETag": '"b"'}),
        ({"ETag": "", "LastModified": EARLY}, {"StorageClass": "GLACIER"}, {"LastModified": LATE}),
        ({"etag": "a", "generation": "1", "mtime": EARLY}, {"etag": "b", "mtime": LATE}, {"generation": "2"}),
        ({"etag": "a", "last_modified": EARLY} | azure(b"1"), {"etag": "b", "last_modified": LATE}, azure(b"2")),
        ({"etag": "a"} | azure(None), {"tags": {"a": "b"}}, {"etag": "b"}),
        ({"ETag": "a", "Content-MD5": "1"}, {"ETag": "b"}, {"Content-MD5": "2"}),
        ({"Last-Modified": "Monday"}, {"url": "elsewhere"}, {"Last-Modified": "Friday"}),
    ],
    ids=["s3", "s3 with no tag", "gcs", "azure", "azure with no sum", "http", "http with only a time"],
)
def test_a_stamp_follows_the_bytes(info, new_metadata, new_bytes):
    assert stamp_of(info | new_metadata) == stamp_of(info) != stamp_of(info | new_bytes)


@pytest.mark.parametrize("variable", ["SHARED_CREDENTIALS", "CONFIG"])
def test_keys_that_are_renewed_in_a_file_are_taken_up(tmp_path, monkeypatch, variable):
    class SaysWhoAsks(BaseHTTPRequestHandler):
        def do_GET(self):
            key = self.headers["Authorization"].partition("Credential=")[2].partition("/")[0].encode()
            self.send_response(200), self.send_header("Content-Length", len(key)), self.end_headers()
            self.wfile.write(key)

    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.delenv(f"AWS_{name}")
    for name in ("SHARED_CREDENTIALS", "CONFIG"):
        monkeypatch.setenv(f"AWS_{name}_FILE", str(tmp_path / name))
    with ThreadingHTTPServer(("127.0.0.1", 0), SaysWhoAsks) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            folder = Folder("s3://bucket/a", {"endpoint_url": f"http://127.0.0.1:{server.server_port}"})
            for key in ("OLD", "NEWER", "NEWEST"):
                (tmp_path / variable).write_text(
                    f"[default]\naws_access_key_id={key}\naws_secret_access_key={key}-s3cret"
                )
                assert folder.read("x", 0, len(key)) == (folder / "b").read("x", 0, len(key)) == key.encode()
                assert redact(f"{key}-s3cret") == "<hidden>"
        finally:
            server.shutdown()
