"""The store at which Paddle's ranks meet, on loopback. Paddle's own would listen on every address."""

import contextlib
import socketserver
import struct
import threading

ADD, GET, CHECK, SET, WAIT = range(5)
STOP_WAIT, READY, NOT_READY = 1, 2, 3


class _Handler(socketserver.StreamRequestHandler):
    def number(self, form):
        return struct.unpack(form, self.rfile.read(struct.calcsize(form)))[0]

    def handle(self):
        values, changed = self.server.values, self.server.changed
        with contextlib.suppress(struct.error, ConnectionError):  # the rank has gone
            while True:
                command, key, answer = self.number("i"), self.rfile.read(self.number("Q")), b""
                given = self.number("q") if command == ADD else None
                given = self.rfile.read(self.number("Q")) if command == SET else given
                with changed:
                    if command == ADD:
                        total = int(values.get(key, 0)) + given
                        values[key], answer = b"%d" % total, struct.pack("q", total)
                    elif command == SET:
                        values[key] = given
                    elif command == GET:
                        answer = struct.pack("Q", len(values[key])) + values[key]
                    elif command == CHECK:
                        answer = struct.pack("i", READY if key in values else NOT_READY)
                    elif changed.wait_for(lambda key=key: key in values, 100):
                        answer = struct.pack("i", STOP_WAIT)
                    else:
                        return
                    changed.notify_all()
                self.wfile.write(answer)


@contextlib.contextmanager
def rendezvous():
    """Gives its port."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        server.values, server.changed, server.daemon_threads = {}, threading.Condition(), True
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
