"""A TCP proxy that breaks chosen calls."""

import contextlib
import re
import socket
import threading
from collections import Counter


class Proxy:
    """`faults` maps a call's name to a list of (action, after so many bytes), used up one per call."""

    def __init__(self, server):
        self.faults = {}
        self.calls = Counter()
        self.sent = Counter()
        self.on_call = lambda name: None
        self._server = server
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{server.transport}://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        _cut(self._listener, *self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = self._server.connect(self._server.transport)
                self._sockets += [near, far]
                state = {"fault": (None, 0), "request": 0, "response": 0}
                for ends in (("request", near, far), ("response", far, near)):
                    threading.Thread(target=self._pump, args=(state, *ends), daemon=True).start()

    def _pump(self, state, direction, source, target):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 18)):
                if name := _call_in(data):
                    self.calls[name] += 1
                    self.on_call(name)
                    pending = self.faults.get(name)
                    state.update(fault=pending.pop(0) if pending else (None, 0), request=0, response=0)
                action, at = state["fault"]
                offset = at - state[direction]
                state[direction] += len(data)
                self.sent[direction] += len(data)
                if 0 <= offset < len(data):
                    if action == f"garble {direction}":
                        data[offset] ^= 1
                    elif action in (f"cut {direction}", f"stall {direction}"):
                        target.sendall(data[:offset])
                        if action.startswith("stall"):
                            return
                        break
                target.sendall(data)
        _cut(source, target)


def _call_in(data):
    if call := re.match(rb"POST /v1/calls/(\w+) ", data):
        return call[1].decode()
    # grpcio sends metadata that it does not know uncompressed, each string after its length.
    if call := re.search(rb"(?s)\x0ftensorhold-call(.)(\w+)", data[:4096]):
        return call[2][: call[1][0]].decode()
    return None


def _cut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
