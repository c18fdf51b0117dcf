"""Counts the collectives of an optimised XLA program, and the bytes that each device sends.

The bytes are those of a ring. A device sends all but its own share of an array that is gathered,
scattered or exchanged, and twice that for an all-reduce.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tidar_jax.bench.compiled import hlo

KINDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
CALLED = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(\{.*?\}|%[\w.-]+)")


class Traffic(NamedTuple):
    calls: int
    bytes_sent: int


def count(text: str, devices: int) -> dict[str, Traffic]:
    """By kind of collective. An all-reduce or an all-to-all is taken to involve all the devices."""
    program, calls, sent = hlo.Program(text, lambda *_: None), Counter[str](), Counter[str]()
    for one, operands, times in _executed(program.computations, program.entry, 1):
        if (kind := one.opcode.removesuffix("-start")) in KINDS:
            calls[kind] += times
            sent[kind] += times * _bytes_sent(one, sum(x.bytes for x in operands), devices)
    return {kind: Traffic(calls[kind], sent[kind]) for kind in KINDS if calls[kind]}


def _executed(
    computations: dict[str, hlo.Computation], name: str, times: int
) -> Iterator[tuple[hlo.Instruction, list[hlo.Instruction], int]]:
    """Yields each instruction with its operands and how often it runs. Every branch of a condition
    is counted, and a loop of unknown length counts as one turn."""
    for one in computations[name].values():
        yield one, [computations[name][operand] for operand in one.operands], times
        if not one.opcode.endswith("-done"):
            turns = int(one.attribute(r'known_trip_count":\{"n":"(\d+)') or 1)
            for called in re.findall(r"%([\w.-]+)", " ".join(CALLED.findall(one.attributes))):
                yield from _executed(computations, called, times * turns)


def _bytes_sent(collective: hlo.Instruction, operand_bytes: int, devices: int) -> int:
    kind = collective.opcode.removesuffix("-start")
    if kind in ("all-gather", "reduce-scatter"):
        # The start of an asynchronous one returns its operands as well as its results.
        result_bytes = collective.bytes - operand_bytes * (kind != collective.opcode)
        return abs(result_bytes - operand_bytes)
    if kind == "collective-permute":
        return operand_bytes
    return (2 if kind == "all-reduce" else 1) * operand_bytes * (devices - 1) // devices
