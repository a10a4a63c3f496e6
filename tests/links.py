"""A slow and unreliable link between two network namespaces, and a client that works across it.

Not every kernel has netem, so the link is two TUN devices with a relay between them. It holds back each IP
packet, and so TCP itself sees the delay. Run this in a namespace of its own.
"""

import fcntl
import json
import os
import queue
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import tensorhold
from tests.servers import Server, eventually

NEAR, FAR = "10.0.0.1", "10.0.0.2"
ONE_WAY_SECONDS = 0.01
_TUNSETIFF, _BARE_PACKETS = 0x400454CA, 0x1001
_TCP, _RESET = 6, 0x04


def _with_reset(packet):
    """The flag, and the checksum mended for it (RFC 1624)."""
    changed = bytearray(packet)
    if not changed[33] & _RESET:
        changed[33] |= _RESET
        total = (~int.from_bytes(packet[36:38]) & 0xFFFF) + _RESET
        changed[36:38] = (~((total & 0xFFFF) + (total >> 16)) & 0xFFFF).to_bytes(2)
    return changed


class Link:
    """Each of `faults`, "reset" or "silence", ends the next connection that has carried a megabyte."""

    def __init__(self, far_pid):
        self.faults = []
        self._carried, self._cut = {}, {}
        near, far = self._device("near", NEAR, os.getpid()), self._device("far", FAR, far_pid)
        for source, target in ((near, far), (far, near)):
            waiting = queue.SimpleQueue()
            threading.Thread(target=self._take, args=(source, waiting), daemon=True).start()
            threading.Thread(target=self._deliver, args=(waiting, target), daemon=True).start()

    @staticmethod
    def _device(name, address, pid):
        descriptor = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH", name.encode(), _BARE_PACKETS))
        subprocess.run(["ip", "link", "set", name, "netns", str(pid)], check=True)
        set_up = f"ip address add {address}/24 dev {name} && ip link set {name} mtu 60000 up"
        subprocess.run(["nsenter", f"--net=/proc/{pid}/ns/net", "sh", "-c", set_up], check=True)
        return descriptor

    def _take(self, source, waiting):
        while packet := os.read(source, 1 << 16):
            if packet[0] != 0x45 or packet[9] != _TCP:
                continue
            ports = frozenset((packet[20:22], packet[22:24]))
            self._carried[ports] = self._carried.get(ports, 0) + len(packet)
            if self.faults and ports not in self._cut and self._carried[ports] > 1 << 20:
                self._cut[ports] = self.faults.pop()
            if (fault := self._cut.get(ports)) != "silence":
                waiting.put((time.monotonic() + ONE_WAY_SECONDS, _with_reset(packet) if fault else packet))

    @staticmethod
    def _deliver(waiting, target):
        while True:
            due, packet = waiting.get()
            time.sleep(max(due - time.monotonic(), 0))
            os.write(target, packet)


def _seconds(action, *arguments, **options):
    start = time.monotonic()
    action(*arguments, **options)
    return round(time.monotonic() - start, 3)


def _work(server, link, transport, mebibytes):
    def connect():
        return tensorhold.Client(
            f"{transport}://{FAR}:{server.ports[transport]}", token=server.token, timeout=6
        )

    def fresh():
        return np.frombuffer(os.urandom(mebibytes << 20), "uint8")

    with connect() as client:
        client.save(1, "small")
        figures = {
            "small save": _seconds(client.save, 2, "small"),
            "small load": _seconds(client.load, "small"),
        }
        figures |= {
            "save": _seconds(client.save, fresh(), transport),
            "load": _seconds(client.load, transport),
        }
    for step, fault in enumerate(("reset", "silence")):
        link.faults, state = [fault], fresh()
        with connect() as client:
            assert client.save(state, transport, step=step).version == 2 + step
        assert not link.faults
        link.faults = [fault]
        with connect() as client:
            assert np.array_equal(client.load(transport), state)
        assert not link.faults
    return figures


def main(folder, transport, mebibytes):
    with Server(
        Path(folder), prefix=["unshare", "--net"], host="0.0.0.0", insecure=1, idle_timeout=4
    ) as server:
        figures = _work(server, Link(server.process.pid), transport, int(mebibytes))
        # The server never heard that the silent connections ended.
        eventually(lambda: not server.files("unfinished") and len(server.files("manifests")) == 5)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
