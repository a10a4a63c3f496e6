"""An interpreter of pickle's binary opcodes.

`pickle.Unpickler` with a `find_class` is not enough. It allocates whatever size or memo index a file
claims, lets BUILD change any object in reach, and overflows the C stack on a deeply nested key. It would
also copy every array into memory, where this leaves the elements in the file until they are wanted.
"""

import struct
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any

from tensorhold.formats.inputs import Input
from tensorhold.formats.pickles.allowed import RECONSTRUCT, Allowed, Global, Record, canonical, refusal
from tensorhold.formats.pickles.arrays import Array, Dtype, Span, bytes_of
from tensorhold.formats.pickles.shortcut import take_array
from tensorhold.model.errors import Error, InvalidDataError
from tensorhold.model.limits import KIB, MAX_NESTING
from tensorhold.model.tensors import TensorSpec

_LEAST_WINDOW_BYTES, _MOST_WINDOW_BYTES = 4 * KIB, 256 * KIB
_SHORT_BYTES = 520
"""No opcode is longer than this, unless it states a length of four or eight bytes."""
_INLINE_BYTES = 16 * KIB
_FREE_VALUES = 1 << 21

_INT, _DOUBLE = struct.Struct("<i"), struct.Struct(">d")
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}
_EMPTY: dict[int, type] = {0x7D: dict, 0x5D: list, 0x8F: set}
_SIZED: dict[int, tuple[int, Callable[[bytes], object] | None]] = {
    0x43: (1, None),  # SHORT_BINBYTES
    0x42: (4, None),  # BINBYTES
    0x8E: (8, None),  # BINBYTES8
    0x96: (8, bytearray),  # BYTEARRAY8
    0x58: (4, lambda data: str(data, "utf-8", "surrogatepass")),  # BINUNICODE
    0x8D: (8, lambda data: str(data, "utf-8", "surrogatepass")),  # BINUNICODE8
    0x55: (1, lambda data: str(data, "latin-1")),  # SHORT_BINSTRING
    0x54: (4, lambda data: str(data, "latin-1")),  # BINSTRING
    0x8A: (1, lambda data: int.from_bytes(data, "little", signed=True)),  # LONG1
    0x8B: (4, lambda data: int.from_bytes(data, "little", signed=True)),  # LONG4
}
"""The width of each opcode's length, and what its bytes become."""
_CONTAINERS = frozenset((tuple, list, set, frozenset, dict, OrderedDict, Record))
_WEIGHED = frozenset((str, bytes, bytearray, Span))


def unpickle(data: Input, allowed: Allowed) -> Any:
    """The object at the input's position, with stand-ins. The input is then at its end."""
    try:
        return _Machine(data, allowed).run()
    except Error:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError, struct.error) as error:
        raise malformed(error) from None


def malformed(why: object) -> InvalidDataError:
    return InvalidDataError(f"the pickle is malformed: {str(why)[:200]}")


def _cut_off() -> InvalidDataError:
    return InvalidDataError("the pickle is cut off")


class _Machine:
    def __init__(self, data: Input, allowed: Allowed) -> None:
        self._input = data
        self._allowed = allowed
        self._start = data.position
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._spent = 0
        self._window_bytes = _LEAST_WINDOW_BYTES

    def run(self) -> Any:
        """The opcodes that each tensor of a state dict takes are here, most frequent first."""
        stack, marks = self._stack, self._marks
        push = stack.append
        memo: dict[int, object] = {}
        data, at, safe = b"", 0, -1
        while True:
            if at > safe:
                data, at = self._window(at), 0
                safe = len(data) - _SHORT_BYTES
            code = data[at]
            at += 1
            if code == 0x94:  # MEMOIZE
                memo[len(memo)] = stack[-1]
            elif code == 0x68:  # BINGET
                value = memo[data[at]]
                makes_array = type(value) is Global and value.name == RECONSTRUCT
                taken = makes_array and take_array(data, at - 1, min(safe, at + _INLINE_BYTES), memo)
                value, at = taken or (value, at + 1)
                push(value)
            elif code == 0x4B:  # BININT1
                push(data[at])
                at += 1
            elif code == 0x8C:  # SHORT_BINUNICODE
                start, at = at + 1, at + 1 + data[at]
                push(data[start:at].decode("utf-8", "surrogatepass"))
            elif code == 0x85:  # TUPLE1
                stack[-1] = (stack[-1],)
            elif code == 0x72:  # LONG_BINPUT
                memo[_INT.unpack_from(data, at)[0]] = stack[-1]
                at += 4
            elif code == 0x6A:  # LONG_BINGET
                push(memo[_INT.unpack_from(data, at)[0]])
                at += 4
            elif code == 0x28:  # MARK
                marks.append(len(stack))
            elif code == 0x74:  # TUPLE
                push(tuple(self._marked()))
            elif code == 0x86:  # TUPLE2
                stack[-2:] = [(stack[-2], stack[-1])]
            elif code == 0x87:  # TUPLE3
                stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
            elif code == 0x4D:  # BININT2
                push(data[at] | data[at + 1] << 8)
                at += 2
            elif code in (0x52, 0x81):  # REDUCE, NEWOBJ
                stack[-2:] = [self._call(stack[-2], stack[-1])]
            elif code == 0x62:  # BUILD
                self._build(stack.pop())
            elif code in _CONSTANTS:
                push(_CONSTANTS[code])
            elif code in _SIZED:
                width, convert = _SIZED[code]
                size = int.from_bytes(data[at : at + width], "little")
                at += width
                if size <= _INLINE_BYTES and at + size <= safe:
                    payload = data[at : at + size]
                    push(convert(payload) if convert else payload)
                    at += size
                else:
                    push(self._payload(at, size, convert))
                    at, safe = 0, -1
            elif code == 0x71:  # BINPUT
                memo[data[at]] = stack[-1]
                at += 1
            elif code == 0x2E:  # STOP
                self._input.position += at
                self._charge(stack[-1:])
                return stack.pop()
            else:
                at = self._rare(code, data, at)

    def _rare(self, code: int, data: bytes, at: int) -> int:
        stack = self._stack
        if code in _EMPTY:
            stack.append(_EMPTY[code]())
        elif code == 0x4A:  # BININT
            stack += _INT.unpack_from(data, at)
            return at + 4
        elif code == 0x47:  # BINFLOAT
            stack += _DOUBLE.unpack_from(data, at)
            return at + 8
        elif code in (0x73, 0x75):  # SETITEM, SETITEMS
            items = self._marked() if code == 0x75 else [stack.pop(-2), stack.pop()]
            self._target(dict, OrderedDict).update(zip(self._keys(items[::2]), items[1::2], strict=True))
        elif code in (0x61, 0x65):  # APPEND, APPENDS
            items = self._marked() if code == 0x65 else [stack.pop()]
            self._target(list).extend(items)
        elif code == 0x90:  # ADDITEMS
            items = self._keys(self._marked())
            self._target(set).update(items)
        elif code == 0x91:  # FROZENSET
            stack.append(frozenset(self._keys(self._marked())))
        elif code == 0x93:  # STACK_GLOBAL
            stack[-2:] = [self._global(stack[-2], stack[-1])]
        elif code in (0x63, 0x69):  # GLOBAL, INST
            module, name, _ = data[at : at + _SHORT_BYTES].split(b"\n", 2)
            stack.append(self._global(module.decode(), name.decode()))
            if code == 0x69:
                raise refusal("the opcode INST")
            return at + len(module) + len(name) + 2
        elif code == 0x80:  # PROTO
            return at + 1
        elif code == 0x95:  # FRAME, which is only a hint for buffering
            return at + 8
        elif code == 0x30:  # POP
            stack.pop()
        elif code == 0x31:  # POP_MARK
            self._marked()
        elif self._input.position + at > (self._input.size or 0):
            raise _cut_off()
        else:
            raise refusal(f"the opcode {code:#04x}")
        return at

    def _window(self, used: int) -> bytes:
        self._input.position += used
        size, self._window_bytes = self._window_bytes, min(2 * self._window_bytes, _MOST_WINDOW_BYTES)
        data = bytes(self._input.peek(size))
        if not data:
            raise _cut_off()
        # Zeros are no opcode, so running into them ends the run.
        return data if len(data) == size else data + bytes(2 * _SHORT_BYTES)

    def _payload(self, used: int, size: int, convert: Callable[[bytes], object] | None) -> object:
        self._input.position += used
        if self._input.position + size > (self._input.size or 0):
            raise _cut_off()
        if size > _INLINE_BYTES and convert in (None, bytearray):
            self._window_bytes = _LEAST_WINDOW_BYTES  # what follows is likely to be skipped as well
            return Span(self._input.elements(TensorSpec("uint8", (size,))), size, convert is bytearray)
        payload = bytes(self._input.take(size, "a pickle"))
        return convert(payload) if convert else payload

    def _marked(self) -> list[Any]:
        mark = self._marks.pop()
        items = self._stack[mark:]
        del self._stack[mark:]
        return items

    def _target(self, *kinds: type) -> Any:
        if type(self._stack[-1]) not in kinds:
            raise TypeError(f"items are added to something that is no {kinds[0].__name__}")
        return self._stack[-1]

    def _global(self, module: object, name: object) -> Global:
        if type(module) is not str or type(name) is not str:
            raise TypeError("the name of a global is not text")
        if (make := self._allowed.get(full := canonical(module[:200], name[:200]))) is None:
            raise refusal(f"{module[:200]}.{name[:200]}")
        return Global(full, make)

    def _call(self, callee: object, arguments: object) -> object:
        if type(callee) is not Global or type(arguments) is not tuple:
            raise TypeError("it calls something that is not a global")
        if callee.name != RECONSTRUCT:  # which looks at no argument
            self._charge(arguments)
        return callee.make(*arguments)

    def _build(self, state: Any) -> None:
        target = self._stack[-1]
        if type(target) is Array and type(state) is tuple:
            if type(state[-1]) is str:
                self._charge(state[-1:])
            target.build(state)
        elif type(target) in (Dtype, Record):
            self._charge([state])
            target.build(state)
        elif type(target) is OrderedDict and type(state) is dict:
            self._charge(state)
            if any(type(name) is not str or name[:2] == "__" or hasattr(OrderedDict, name) for name in state):
                raise refusal("BUILD to replace a method of collections.OrderedDict")
            vars(target).update(state)
        else:
            raise refusal(f"BUILD on {target.name if type(target) is Global else type(target).__name__}")

    def _keys(self, items: list[Any]) -> list[Any]:
        if set(map(type, items)) <= {str}:
            return items
        self._charge(items)
        return [bytes_of(item) if type(item) is Span else item for item in items]

    def _charge(self, values: Collection[Any], depth: int = 0) -> None:
        """Count what is about to be hashed, copied or walked.

        By referring to itself, a file of 1 KB can stand for more values than any machine could visit.
        """
        if depth > MAX_NESTING:
            raise InvalidDataError(f"the pickle is nested more than {MAX_NESTING} deep, or contains itself")
        self._spent += len(values)
        for value in values:
            if (kind := type(value)) in _WEIGHED:
                self._spent += len(value) >> 4
            elif kind is Array:
                continue
            elif kind is int:
                self._spent += value.bit_length() >> 7
            elif kind is Record:
                self._charge([value.state], depth + 1)
            elif kind in _CONTAINERS:
                self._charge(value, depth + 1)
                if isinstance(value, dict):
                    self._charge(value.values(), depth + 1)
                if kind is OrderedDict:
                    self._charge([vars(value)], depth)
        if self._spent > _FREE_VALUES + 4 * (self._input.position - self._start):
            raise InvalidDataError("the pickle repeats its own parts far beyond its size")
