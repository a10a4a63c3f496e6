"""Tell a format by its first bytes."""

import json
import re
from typing import Literal

from tensorhold.formats.inputs import Input

Kind = Literal["dense", "npy", "safetensors", "json", "zip", "pickle"]

_LOOK_BYTES = 64
_SIGNATURES: dict[Kind, re.Pattern[bytes]] = {
    # First, because its length may start like any of the others.
    "safetensors": re.compile(rb"(?!\0{4}).{4}\0{4}\s*\{", re.DOTALL),
    "dense": re.compile(rb"\0{4}"),
    "npy": re.compile(rb"\x93NUMPY"),
    "zip": re.compile(rb"PK(\x03\x04|\x05\x06)"),
    "pickle": re.compile(rb"\x80[\x02-\x05]"),
}
_JSON_START = re.compile(r"\s*([\[{][\s\x20-\U0010fffc]*|(-?[\d.eE+-]+|true|false)\s*)\Z")


def sniff(data: Input) -> Kind | None:
    start = bytes(data.peek(_LOOK_BYTES))
    for kind, signature in _SIGNATURES.items():
        if signature.match(start):
            return kind
    return "json" if _JSON_START.match(start.decode(json.detect_encoding(start), "ignore")) else None
