"""Static validation of a pickle's opcodes, to reject input that would crash or hang the unpickler.

Hashing a deeply nested tuple overflows the C stack, hashing one with repeated subtuples takes exponential time, and
the unpickler allocates memory for a declared length or memo index without checking it.
"""

import pickletools
from functools import cache

import numpy as np
from numpy.typing import NDArray

from roadbench._utils.jit import kernel
from roadbench._utils.typing import Ints
from roadbench.errors import FormatError

_MAX_TUPLE_LENGTH, _MAX_TUPLE_DEPTH = 256, 2
_MAX_ARGUMENT = 1 << 40  # Parsed arguments saturate here, above any file size and below int64 overflow.
_BYTE_VALUE_COUNT = 256
_NEWLINE, _DIGIT_ZERO, _DIGIT_NINE = b"\n09"
_MARK_DEPTH = -1

# Opcode kinds.
_UNKNOWN, _OTHER, _TUPLE, _PUT, _GET, _MEMOIZE, _DUP, _MARK, _STOP = range(9)
# Results of `_scan_opcodes`.
_VALID, _CORRUPT, _TUPLE_TOO_DEEP, _TUPLE_TOO_LONG = range(4)
# Columns of the opcode table.
_COLUMN_COUNT = 7
_KIND, _FIXED_BYTES, _LINE_COUNT, _PREFIX_BYTES, _POPS_TO_MARK, _POP_COUNT, _PUSH_COUNT = range(_COLUMN_COUNT)


def validate_pickle(content: bytes) -> None:
    """Raise `FormatError` if the pickle is truncated or corrupt, or has a tuple that exceeds the limits."""
    status = _scan_opcodes(np.frombuffer(content, np.uint8), _build_opcode_table())
    if status == _TUPLE_TOO_DEEP:
        raise FormatError(f"tuples are nested too deeply for a graph; the limit is {_MAX_TUPLE_DEPTH} levels.")
    if status == _TUPLE_TOO_LONG:
        raise FormatError(f"a tuple is too long for a graph; the limit is {_MAX_TUPLE_LENGTH} items.")
    if status == _CORRUPT:
        raise FormatError("the pickle is truncated or corrupt.")


@cache
def _build_opcode_table() -> Ints:
    """Tabulate the kind, argument encoding and stack effect of each opcode, indexed by its byte value."""
    kinds = {"TUPLE": _TUPLE, "PUT": _PUT, "GET": _GET, "MEMOIZE": _MEMOIZE, "DUP": _DUP, "MARK": _MARK, "STOP": _STOP}
    length_prefix_bytes = {
        pickletools.TAKEN_FROM_ARGUMENT1: 1,
        pickletools.TAKEN_FROM_ARGUMENT4: 4,
        pickletools.TAKEN_FROM_ARGUMENT4U: 4,
        pickletools.TAKEN_FROM_ARGUMENT8U: 8,
    }
    table = np.zeros((_BYTE_VALUE_COUNT, _COLUMN_COUNT), np.int64)
    for opcode in pickletools.opcodes:
        size, operands = opcode.arg.n if opcode.arg else 0, opcode.stack_before
        line_count = (size == pickletools.UP_TO_NEWLINE) + (opcode.arg is pickletools.stringnl_noescape_pair)
        pops_to_mark = pickletools.markobject in operands
        pop_count = operands.index(pickletools.markobject) if pops_to_mark else len(operands)
        push_count = len(opcode.stack_after)
        # These opcodes mutate their first operand, which stays on the stack.
        if opcode.name.startswith(("APPEND", "SETITEM", "ADDITEMS", "BUILD", "READONLY")):
            pop_count, push_count = pop_count - 1, 0
        kind = next((kind for keyword, kind in kinds.items() if keyword in opcode.name), _OTHER)
        prefix_bytes = length_prefix_bytes.get(size, 0)
        table[ord(opcode.code)] = kind, max(size, 0), line_count, prefix_bytes, pops_to_mark, pop_count, push_count
    return table


@kernel
def _scan_opcodes(content: NDArray[np.uint8], table: Ints) -> int:
    """Simulate the stack and the memo, representing each object by its tuple nesting depth. Return a status."""
    size = len(content)
    stack = np.empty(size + 1, np.int8)
    memo, is_memoized = np.zeros(size + _BYTE_VALUE_COUNT, np.int8), np.zeros(size + _BYTE_VALUE_COUNT, np.bool_)
    offset = top = memo_count = 0
    while offset < size:
        opcode, offset, argument = content[offset], offset + 1, 0
        kind, argument_bytes = table[opcode, _KIND], table[opcode, _FIXED_BYTES] + table[opcode, _PREFIX_BYTES]
        if kind == _UNKNOWN or offset + argument_bytes > size:
            return _CORRUPT
        for i in range(argument_bytes - 1, -1, -1):  # Little-endian.
            argument = min(argument * _BYTE_VALUE_COUNT + content[offset + i], _MAX_ARGUMENT)
        offset += argument_bytes + (argument if table[opcode, _PREFIX_BYTES] else 0)
        for _ in range(table[opcode, _LINE_COUNT]):
            while offset < size and content[offset] != _NEWLINE:
                if (kind == _PUT or kind == _GET) and not _DIGIT_ZERO <= content[offset] <= _DIGIT_NINE:
                    return _CORRUPT
                argument, offset = min(argument * 10 + content[offset] - _DIGIT_ZERO, _MAX_ARGUMENT), offset + 1
            offset += 1
        if kind == _STOP:
            return _VALID
        if kind == _MEMOIZE:
            kind, argument = _PUT, memo_count
        if (kind == _PUT or kind == _GET) and argument >= len(memo):
            return _CORRUPT
        if (kind == _PUT or kind == _DUP) and not top:
            return _CORRUPT
        if kind == _PUT:
            memo_count += not is_memoized[argument]
            memo[argument], is_memoized[argument] = stack[top - 1], True
        elif kind == _GET or kind == _DUP or kind == _MARK:
            stack[top] = memo[argument] if kind == _GET else stack[top - 1] if kind == _DUP else _MARK_DEPTH
            top += 1
        else:
            bottom = top
            while table[opcode, _POPS_TO_MARK] and bottom and stack[bottom - 1] != _MARK_DEPTH:
                bottom -= 1
            bottom -= table[opcode, _POPS_TO_MARK] + table[opcode, _POP_COUNT]
            if bottom < 0:
                return _CORRUPT
            depth = 0
            for i in range(bottom, top):
                depth = max(depth, stack[i])
            if kind == _TUPLE and depth >= _MAX_TUPLE_DEPTH:
                return _TUPLE_TOO_DEEP
            if kind == _TUPLE and top - bottom > _MAX_TUPLE_LENGTH:
                return _TUPLE_TOO_LONG
            stack[bottom], top = depth + 1 if kind == _TUPLE else 0, bottom + table[opcode, _PUSH_COUNT]
    return _CORRUPT
