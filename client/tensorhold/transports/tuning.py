"""Socket options for bulk transfers, for both ends of a connection."""

import contextlib
import ipaddress
import socket
from typing import Any


def tune(connection: Any) -> None:
    """Loopback cannot be congested, yet BBR paces it with a timer for each packet, which halves its speed.

    Reno never paces, and is the one algorithm that every Linux user may choose. Real networks keep theirs.
    """
    with contextlib.suppress(OSError, AttributeError):
        if ipaddress.ip_address(connection.getpeername()[0]).is_loopback:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
