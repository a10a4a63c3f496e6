"""Does `chattr -R +S` on a folder, so that every write in it returns only once it is on the disk.

SeaweedFS writes an object, its index entry and its name before it answers a PUT, but syncs none of them.
"""

import contextlib
import fcntl
import os
import struct
import sys
import tempfile
from pathlib import Path

# From linux/fs.h, for x86-64 and arm64. On a folder the flag implies `chattr +D`, which XFS would refuse.
_GET_FLAGS, _SET_FLAGS, _SYNC = 0x80086601, 0x40086602, 0x8
_OPT_OUT = "TENSORHOLD_ALLOW_UNSYNCED"


def _flags(descriptor: int) -> int:
    return int.from_bytes(fcntl.ioctl(descriptor, _GET_FLAGS, bytes(4)), sys.byteorder)


def _mark(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if not (flags := _flags(descriptor)) & _SYNC:
            fcntl.ioctl(descriptor, _SET_FLAGS, struct.pack("I", flags | _SYNC))
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _make_synchronous(folder: Path) -> None:
    _mark(folder)
    with tempfile.TemporaryFile(dir=folder) as new:
        if not _flags(new.fileno()) & _SYNC:
            raise OSError("new files do not inherit the flag")
    # The image brings a folder of its own, and files that were restored from a backup lack the flag.
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # SeaweedFS may be running
            _mark(path)


def main(folder: Path) -> None:
    # Only the owner may set flags. That is root until SeaweedFS's container is made, and then its user.
    os.setuid(folder.stat().st_uid)
    try:
        _make_synchronous(folder)
    except OSError as error:
        problem = f"SeaweedFS's volume cannot be made synchronous ({error}), so a power cut could lose saves."
        if os.environ.get(_OPT_OUT) != "1":
            sys.exit(f"{problem} Keep the volume on ext4 or XFS, or accept that with {_OPT_OUT}=1.")
        print(problem, file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
