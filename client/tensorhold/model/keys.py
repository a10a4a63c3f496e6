"""Keys, the paths in a tree written as text, and the patterns that choose among them."""

import difflib
import fnmatch
import re
from collections.abc import Iterable, Sequence

from tensorhold.model.errors import InvalidDataError

Key = str | None
"""None is the root, which differs from the key "" below it."""

ROOT = "~"
"""Stands for the root where text is needed. No key is spelled so."""


def join(parent: Key, segment: str) -> str:
    return segment if parent is None else f"{parent}/{segment}"


def lineage(key: str) -> list[str]:
    """A key, then the keys of the containers around it."""
    parts = key.split("/")
    return ["/".join(parts[:length]) for length in range(len(parts), 0, -1)]


def shown(key: Key) -> str:
    return "the top-level value" if key is None else repr(key)


def segments(dict_keys: Sequence[object]) -> list[str]:
    """The path segment for each key of one dict, all different.

    JSON Pointer's escapes keep "a/b" apart from nesting. A key that is not a string is written as it
    prints, with "~:" in front if a sibling is spelled the same.
    """
    texts = [str(key).replace("~", "~0").replace("/", "~1") for key in dict_keys]
    if len(set(texts)) < len(texts):
        taken = {text for key, text in zip(dict_keys, texts, strict=True) if isinstance(key, str)}
        for position, key in enumerate(dict_keys):
            if not isinstance(key, str):
                while texts[position] in taken:
                    texts[position] = f"~:{texts[position]}"
                taken.add(texts[position])
    return texts


def suggestion(wanted: str, known: Sequence[str]) -> str:
    """The end of a message about a key or name that does not exist."""
    near = [key for key in known if key.startswith(wanted)][:3]
    # Fuzzy matching is slow, and an error must not be.
    near = near or difflib.get_close_matches(wanted, known[:5000], n=3)
    return f"; did you mean {' or '.join(map(repr, near))}?" if near else ""


class Patterns:
    """Keys or globs. One that matches a container's key stands for all that is below it."""

    def __init__(self, patterns: str | Iterable[str]) -> None:
        self.texts = (
            list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
        )
        if not all(isinstance(text, str) for text in self.texts):
            raise InvalidDataError("keys are strings, such as 'model/wte.weight' or 'opt/state/0'")
        self._unused = set(self.texts)
        self._literals = frozenset(self.texts)
        self._globs = {
            text: re.compile(fnmatch.translate(text)) for text in self.texts if re.search(r"[*?[]", text)
        }

    def prefer_exact(self, known: Iterable[str]) -> None:
        """A pattern that is one of these keys, such as "w[0]", means that key alone."""
        for key in known if self._globs else ():
            self._globs.pop(key, None)

    def match(self, key: str) -> bool:
        matched = [text for text, glob in self._globs.items() if glob.match(key)]
        if key in self._literals:
            matched.append(key)
        self._unused.difference_update(matched)
        return bool(matched)

    @property
    def unused(self) -> list[str]:
        return [text for text in self.texts if text in self._unused]


class Selection:
    """What `keys=` and `exclude=` leave of a tree."""

    def __init__(
        self, keys: str | Iterable[str] | None = None, exclude: str | Iterable[str] | None = None
    ) -> None:
        self.keys = None if keys is None else Patterns(keys)
        self.exclude = None if exclude is None else Patterns(exclude)

    def includes(self, key: str, *, inherited: bool) -> bool:
        return self.keys is None or self.keys.match(key) or inherited

    def excludes(self, key: str) -> bool:
        return self.exclude is not None and self.exclude.match(key)
