"""A model of a disk that promises no more than POSIX does, driven by recorded system calls.

A file's data is safe once the file is synced, and a name once its folder is. Until then any sector of a
write, and any change of a name, may be lost or kept. An **image** maps paths to bytes, or folders to None.
"""

import copy
import os
import shutil
from pathlib import Path

from tests.faults.tracing import SYNCS, WRITES

_SECTOR = 512


def _is_modelled(path):
    """SQLite writes its index of the log through a memory map, and makes it afresh after a crash."""
    return not path.name.endswith("-shm")


def read_image(root):
    paths = filter(_is_modelled, sorted(root.rglob("*")))
    return {path.relative_to(root): None if path.is_dir() else path.read_bytes() for path in paths}


def write_image(root, image):
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    for path, data in image.items():
        (root / path).mkdir() if data is None else (root / path).write_bytes(data)
    return root


class _File:
    """A change is an offset with its data, or a new size with None."""

    def __init__(self, data=b""):
        self.cached, self.synced, self.unsynced, self.position = bytearray(data), data, [], 0

    @staticmethod
    def apply(content, change):
        offset, data = change
        content.extend(bytes(max(offset - len(content), 0)))
        content[offset : None if data is None else offset + len(data)] = data or b""

    def after_a_cut(self, survives):
        content = bytearray(self.synced)
        for offset, data in self.unsynced:
            if survives():
                if data and not survives():  # it is torn
                    data = data[: _SECTOR - offset % _SECTOR]
                self.apply(content, (offset, data))
        return bytes(content)


class _Folder:
    """A change maps names to nodes or to None, and is atomic."""

    def __init__(self):
        self.cached, self.synced, self.unsynced = {}, {}, []

    apply = staticmethod(dict.update)

    def after_a_cut(self, survives):
        entries = dict(self.synced)
        for change in self.unsynced:
            if survives():
                entries.update(change)
        return entries


def _change(node, change):
    node.apply(node.cached, change)
    node.unsynced.append(change)


class Disk:
    def __init__(self, root):
        """What is under `root` now counts as synced."""
        self.root, self._top = root, _Folder()
        for path, data in read_image(root).items():
            folder, node = self._find(root / path.parent), _Folder() if data is None else _File(data)
            folder.cached[path.name] = folder.synced[path.name] = node

    def copy(self):
        return copy.deepcopy(self)

    def _find(self, path):
        node = self._top
        for name in path.relative_to(self.root).parts:
            node = node and node.cached.get(name)
        return node

    def replay(self, calls):
        for call in calls:
            self.apply(call)

    def apply(self, call):
        path = Path(os.fsdecode(call.strings[0]))
        if not (path.is_relative_to(self.root) and _is_modelled(path)):
            return
        node = self._find(path)
        folder = None if path == self.root else self._find(path.parent)
        if call.result < 0:
            # Linux marks the pages clean, so they stay readable and no later sync writes them.
            if call.name in SYNCS and isinstance(node, _File):
                node.unsynced = []
        elif call.name in SYNCS:
            node.synced, node.unsynced = node.after_a_cut(lambda: True), []
        elif call.name in WRITES:
            offset = node.position if call.name == "write" else int(call.rest.rpartition(",")[2])
            _change(node, (offset, call.strings[1][: call.result]))
            node.position += call.result * (call.name == "write")
        elif call.name == "lseek":
            node.position = call.result
        elif call.name == "ftruncate":
            _change(node, (int(call.rest.rpartition(",")[2]), None))
        elif call.name == "openat":
            if node is None:
                _change(folder, {path.name: _File()})
            elif "O_TRUNC" in call.rest:
                _change(node, (0, None))
        elif call.name.startswith("rename"):
            target = Path(os.fsdecode(call.strings[1]))
            if target.parent == path.parent:
                _change(folder, {path.name: None, target.name: node})
            else:
                _change(folder, {path.name: None})
                _change(self._find(target.parent), {target.name: node})
        else:
            _change(folder, {path.name: _Folder() if call.name.startswith("mkdir") else None})

    def _image(self, content_of):
        def walk(path, folder):
            for name, node in sorted(content_of(folder).items()):
                if isinstance(node, _File):
                    yield path / name, bytes(content_of(node))
                elif node:
                    yield path / name, None
                    yield from walk(path / name, node)

        return dict(walk(Path(), self._top))

    def after_a_kill(self):
        return self._image(lambda node: node.cached)

    def after_a_cut(self, survives=lambda: False):
        """`survives` is asked about each change that is not synced."""
        return self._image(lambda node: node.after_a_cut(survives))

    def assert_true_to_life(self):
        """A call that was missed or misread would show here."""
        modelled, real = self.after_a_kill(), read_image(self.root)
        differing = [path for path in modelled | real if modelled.get(path, 0) != real.get(path, 0)]
        assert not differing, differing
