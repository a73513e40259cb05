"""Reads in a caller's bytecode whether it throws away the result of the call that it is making."""

import dis
from functools import lru_cache
from types import CodeType, FrameType

# In `results.extend(map(f, ...))` it is the method's None that is thrown away, and not what `f`
# returns. These methods are written in C, and so have no frame of their own to tell them apart.
_COLLECTING_METHODS = "extend", "extendleft", "update"


def discards_result(caller: FrameType) -> bool:
    """Whether the call is a statement. A result that is named, returned or shown counts as used."""
    return _is_statement(caller.f_code, caller.f_lasti)


@lru_cache(1024)
def _is_statement(code: CodeType, call_offset: int) -> bool:
    instructions = list(dis.get_instructions(code))
    *before, call = (i for i in instructions if i.offset <= call_offset)
    following = _first_from(instructions, call.offset + 1)
    while following.opname == "JUMP_FORWARD":  # From a branch of a conditional expression.
        following = _first_from(instructions, following.argval)
    return following.opname == "POP_TOP" and _method_of(call, before) not in _COLLECTING_METHODS


def _first_from(instructions: list[dis.Instruction], offset: int) -> dis.Instruction:
    return next(i for i in instructions if i.offset >= offset and i.opname != "EXTENDED_ARG")


def _method_of(call: dis.Instruction, before: list[dis.Instruction]) -> str | None:
    """The attribute that is called, whose expression starts in the source where the call does."""
    for instruction in reversed(before):
        is_attribute = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_attribute and _start(instruction) == _start(call):
            return instruction.argval
    return None


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    assert instruction.positions
    return instruction.positions.lineno, instruction.positions.col_offset
