"""Mutations that keep a document well formed, so that they reach the checks behind its syntax."""

import json
import random
import struct

import atheris
import msgspec

from tensorhold.model.checksums import seal

_NUMBERS = [0, 1, -1, 2, 3, 65, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63), 2**63, 2**64 - 1]
_OTHERS = [None, True, 0.5, 1e308, float("nan"), "", "\0", "a/b", "*", "é" * 600, "complex64", "bool", [], {}]
_ENVELOPE_BYTES = len(seal(None)) - 1


def _places(value):
    """Each container with each of its indexes."""
    keys = range(len(value)) if type(value) is list else value if type(value) is dict else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _changed_bytes(data, chance):
    try:
        if data.startswith(b"THLD"):
            return seal(_changed(msgspec.msgpack.decode(data[_ENVELOPE_BYTES:]), chance))
        if chance.random() < 0.7:
            return msgspec.msgpack.encode(_changed(msgspec.msgpack.decode(data), chance))
    except (ValueError, TypeError, RecursionError, MemoryError, OverflowError):
        pass
    at = 8 * chance.randrange(len(data) // 8 + 1)  # most others are columns of integers
    return data[:at] + struct.pack("<Q", chance.choice(_NUMBERS) % 2**64) + data[at + chance.choice((0, 8)) :]


def _changed(document, chance):
    places = list(_places(root := [document]))
    blobs = [(holder, key) for holder, key in places if type(holder[key]) is bytes]
    holder, key = chance.choice(blobs if blobs and chance.random() < 0.4 else places)
    value, roll = holder[key], chance.random()
    if type(value) is bytes and roll < 0.9:
        holder[key] = _changed_bytes(value, chance)
    elif value in ([], None) and roll < 0.7:
        other = chance.choice(_NUMBERS + _OTHERS)
        holder[key] = other if value is None else [other]
    elif type(value) is int and roll < 0.7:
        holder[key] = chance.choice(_NUMBERS)
    elif roll < 0.3:
        holder[key] = chance.choice(_NUMBERS + _OTHERS)
    elif roll < 0.7:
        other, its_key = chance.choice(places)
        holder[key] = msgspec.msgpack.decode(msgspec.msgpack.encode(other[its_key]))
    elif roll < 0.8:
        holder[key] = [value]
    elif roll < 0.9 and holder is not root:
        del holder[key]
    elif type(holder) is list:
        holder.insert(key, value)
    return root[0]


def _mutator(decode, encode):
    def mutate(data, most_bytes, seed):
        chance = random.Random(seed)
        if chance.random() < 0.7:
            try:
                return encode(_changed(decode(data), chance))[:most_bytes]
            except (ValueError, TypeError, LookupError, RecursionError, MemoryError, OverflowError):
                pass  # it is no such document, or cannot be written as one
        return atheris.Mutate(data, most_bytes)

    return mutate


def _split_safetensors(data):
    stop = 8 + int.from_bytes(data[:8], "little")
    return [json.loads(data[8:stop]), data[stop:]]


def _join_safetensors(parts):
    header = json.dumps(parts[0]).encode()
    return struct.pack("<Q", len(header)) + header + parts[1]


of_msgpack = _mutator(msgspec.msgpack.decode, msgspec.msgpack.encode)
of_json = _mutator(json.loads, lambda document: json.dumps(document).encode())
of_safetensors = _mutator(_split_safetensors, _join_safetensors)
