"""An HTTP proxy in front of MinIO that fails chosen requests as an object store does."""

import contextlib
import http.client
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANSWERS = {
    "SlowDown": 503,
    "InternalError": 500,
    "AccessDenied": 403,
    "NoSuchBucket": 404,
    "XMinioStorageFull": 507,
}
_LOCK = threading.Lock()
"""Several proxies may share their faults."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def forward(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        fault = self.server.fault_for(f"{self.command} {self.path}")
        if callable(fault):
            fault = fault()
        if fault in ANSWERS:
            error = f"<Error><Code>{fault}</Code><Request>a-session-token</Request></Error>".encode()
            return self.answer(ANSWERS[fault], [("content-length", len(error))], error)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as link:
            link.request(self.command, self.path, body, dict(self.headers))
            response = link.getresponse()
            data = response.read()
        headers = [it for it in response.getheaders() if it[0].lower() != "transfer-encoding"]
        if response.getheader("content-length") is None:
            headers.append(("content-length", len(data)))
        self.close_connection = fault in ("no answer", "half an answer")
        if fault != "no answer":
            self.answer(response.status, headers, data[: len(data) // 2] if self.close_connection else data)
        return None

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class FaultyS3(ThreadingHTTPServer):
    """`faults` maps a pattern of "METHOD PATH" to a list of faults, used up one per request, or to one.

    A fault is a code in ANSWERS, "no answer", "half an answer", or a function that gives one or None.
    """

    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.faults, self.requests = target, {}, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def fault_for(self, request):
        with _LOCK:
            self.requests.append(request)
            for pattern, faults in list(self.faults.items()):
                if faults and re.search(pattern, request):
                    return faults.pop(0) if isinstance(faults, list) else faults
        return None

    def close(self):
        self.shutdown()
        self.server_close()
