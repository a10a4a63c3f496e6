"""The clock of all times in the catalog. In a cluster it is the database's, so servers' clocks may differ."""

import time

_offset = 0.0


def now() -> float:
    return time.time() + _offset


def set_to(moment: float) -> None:
    global _offset
    _offset = moment - time.time()
