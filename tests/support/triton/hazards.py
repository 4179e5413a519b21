"""Finds machine code for Hopper that writes to a register while a product may still read it.

Hopper's tensor-core products (HGMMA) run in the background, and can take their first operand from
four registers. They are issued in groups, and a wait says how many of the newest groups may go on
running. PTX leaves the result undefined if an operand changes before its group has been waited for.
"""

import re

_OPERAND_REGISTERS = 4
_MOST_GROUPS = 8  # No wait allows more, so counting on would only make the search endless.
_WRITES_NO_REGISTER = ("HGMMA", "ST", "BAR", "WARPSYNC")
_WIDTHS = {4: r"\.128|^LDSM.*\.4", 2: r"\.64|\.WIDE|^LDSM.*\.2|^CS2R|^D(ADD|MUL|FMA)"}


def _written(instruction):
    first = re.match(r"(?:P\w+, )?R(\d+)", instruction.operands)
    if first is None or instruction.opcode.startswith(_WRITES_NO_REGISTER):
        return set()
    width = next((n for n, kinds in _WIDTHS.items() if re.search(kinds, instruction.opcode)), 1)
    return {int(first[1]) + offset for offset in range(width)}


def _ends_group(instruction):
    return instruction.opcode.startswith("HGMMA") and "gsb0" in instruction.operands


def _waits_for(instruction, groups):
    """Whether it waits for a product, of whose own and later groups so many have ended."""
    allowed = re.fullmatch(r"gsb0, 0x(\w+)", instruction.operands)
    is_wait = "DEPBAR" in instruction.opcode and allowed and not instruction.is_conditional
    return bool(is_wait) and int(allowed[1], 16) < groups


def _successors(code):
    """For each instruction's index, the indices of those that can run next."""
    index_of = {instruction.address: index for index, instruction in enumerate(code)}
    successors = []
    for index, instruction in enumerate(code):
        target = instruction.branch_target
        following = [] if target is None else [index_of[target]]
        # A branch may also have its condition as an operand.
        may_go_on = instruction.is_conditional or "," in instruction.operands
        if may_go_on or not (following or instruction.opcode == "EXIT"):
            following += [index + 1] * (index + 1 < len(code))
        successors.append(following)
    return successors


def _while_running(code, successors, product):
    """Every instruction that some path reaches between the product and its wait."""
    pending, visited = [(product, 0)], set()
    while pending:
        index, groups = pending.pop()
        groups = min(groups + _ends_group(code[index]), _MOST_GROUPS)
        for following in successors[index]:
            if (following, groups) not in visited and not _waits_for(code[following], groups):
                visited.add((following, groups))
                pending.append((following, groups))
                yield code[following]


def overwritten_operands(code):
    """Pairs of a product and an instruction that may overwrite its operand."""
    successors, found = _successors(code), []
    for index, product in enumerate(code):
        operand = re.match(r"R\d+, R(\d+),", product.operands)
        if product.opcode.startswith("HGMMA") and operand:
            read = {int(operand[1]) + offset for offset in range(_OPERAND_REGISTERS)}
            others = _while_running(code, successors, index)
            found += [(product, other) for other in others if _written(other) & read]
    return found
