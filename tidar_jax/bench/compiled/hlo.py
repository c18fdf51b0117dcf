"""Counts what an optimised XLA program does, from its text.

A kernel moves the bytes that it reads and writes. One that slices or gathers an operand reads only
that part, and one that updates an array in place writes only the update. The card's caches are not
modelled, nor are repeated reads within a kernel.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?: .*\n)+)", re.MULTILINE)
INSTRUCTION = re.compile(r" +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)((?:, .*)?)$")
ARRAY = re.compile(r"\b(?:pred|(?:[suc]|b?f)(\d+)\w*)\[([\d,]*)\]")

FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
FREE |= {"opt-barrier", "add-dependency", "async-done", "fusion-done", "copy-done"}
SELECTING = {"slice", "dynamic-slice", "gather"}
"""These read only as many elements of their first operand as they return."""
UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}
"""These change their first operand in place, and this operand holds the new elements."""
READING_ALL = {"dot", "broadcast", "reduce-window", "sort", "concatenate", "pad", "custom-call"}
"""A part of their result may depend on the whole of an operand."""


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def arrays(self) -> list[int]:
        """The bytes of each array in its result."""
        return [
            math.ceil(int(bits or 8) * math.prod(map(int, filter(None, sizes.split(",")))) / 8)
            for bits, sizes in ARRAY.findall(self.shape)
        ]

    @property
    def dimensions(self) -> tuple[int, ...]:
        """The shape of its first result."""
        return tuple(map(int, filter(None, ARRAY.findall(self.shape)[0][1].split(","))))

    @property
    def bytes(self) -> int:
        return sum(self.arrays)

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    @property
    def source(self) -> str:
        """The JAX operation that it came from."""
        return self.attribute(r'op_name="([^"]*)"') or self.name


Computation = dict[str, Instruction]
"""Instructions by name. Each follows its operands, and the last one is the result."""
KernelBytes = Callable[[Instruction, list[Instruction]], int | None]
"""Given a custom call and its operands, returns the bytes that it moves. None stands for all of its
operands and results, once each."""


@dataclass
class Costs:
    bytes_by_source: Counter[str]
    kernels: int
    host_waits: Counter[str]
    """By source: the branches and loop turns that the host decides from a value on the device."""

    def add(self, other: "Costs", times: int = 1) -> None:
        self.kernels += times * other.kernels
        self.bytes_by_source.update({k: times * n for k, n in other.bytes_by_source.items()})
        self.host_waits.update({k: times * n for k, n in other.host_waits.items()})


def count(text: str, kernel_bytes: KernelBytes = lambda call, operands: None) -> Costs:
    """A condition counts as its costliest branch, and a loop of unknown length as one turn."""
    program = Program(text, kernel_bytes)
    return program.costs(program.entry)


class Program:
    def __init__(self, text: str, kernel_bytes: KernelBytes) -> None:
        self.kernel_bytes = kernel_bytes
        self.computations: dict[str, Computation] = {}
        for is_entry, name, body in COMPUTATION.findall(text):
            self.computations[name] = {one.name: one for one in _instructions(body)}
            if is_entry:
                self.entry = name

    def costs(self, name: str) -> Costs:
        computation, total = self.computations[name], Costs(Counter(), 0, Counter())
        for one in computation.values():
            if one.opcode == "while":
                turns = one.attribute(r'known_trip_count":\{"n":"(\d+)')
                total.add(self.costs(one.attribute(r"body=%([\w.-]+)")), int(turns or 1))
                total.host_waits += Counter({one.source: not turns})
            elif one.opcode == "conditional":
                names = one.attribute(r"(branch_computations=\{.*?\}|true_computation=\S+ \S+)")
                branches = map(self.costs, re.findall(r"%([\w.-]+)", names))
                total.add(max(branches, key=lambda branch: branch.bytes_by_source.total()))
                total.host_waits[one.source] += 1
            elif one.opcode in ("call", "async-start"):
                total.add(self.costs(one.attribute(r"(?:to_apply|calls)=%([\w.-]+)")))
            elif one.opcode not in FREE:
                total.kernels += 1
                total.bytes_by_source[one.source] += self._moved(one, computation)
        return total

    def _moved(self, kernel: Instruction, computation: Computation) -> int:
        operands = [computation[name] for name in kernel.operands]
        if kernel.opcode == "custom-call":
            if (declared := self.kernel_bytes(kernel, operands)) is not None:
                return declared
            # cuBLAS returns its workspace after the product, and touches little of it.
            results = kernel.arrays[:1] if "__cublas" in kernel.attributes else kernel.arrays
            return sum(results) + sum(operand.bytes for operand in operands)
        shares = self._shares_read(kernel, computation)
        read = sum(share * operand.bytes for share, operand in zip(shares, operands, strict=True))
        return round(read) + self._written(kernel, computation)

    def _fused(self, one: Instruction) -> Computation | None:
        is_fusion = one.opcode in ("fusion", "fusion-start")
        return self.computations[one.attribute(r"calls=%([\w.-]+)")] if is_fusion else None

    def _shares_read(
        self, one: Instruction, computation: Computation, share: float = 1.0
    ) -> list[float]:
        """The share of each operand that is read, to compute `share` of the result."""
        if fused := self._fused(one):
            needed = dict.fromkeys(fused, 0.0) | {next(reversed(fused)): share}
            for inner in reversed(fused.values()):
                shares = self._shares_read(inner, fused, min(needed[inner.name], 1.0))
                for name, operand_share in zip(inner.operands, shares, strict=True):
                    needed[name] += operand_share
            parameters = (inner for inner in fused.values() if inner.opcode == "parameter")
            in_order = sorted(parameters, key=lambda inner: int(inner.attributes))
            return [min(needed[inner.name], 1.0) for inner in in_order]
        shares = [float(share > 0) if one.opcode in READING_ALL else share] * len(one.operands)
        if one.opcode in SELECTING:
            shares[0] = min(share * one.bytes / max(computation[one.operands[0]].bytes, 1), 1.0)
        elif one.opcode in UPDATE_OPERAND and self._is_in_place(one, computation):
            shares[0] = 0.0
        return shares

    def _is_in_place(self, update: Instruction, computation: Computation) -> bool:
        """An update of an array that its own kernel computes must write the whole result."""
        target = _before_bitcasts(computation[update.operands[0]], computation)
        is_in_fusion = not any(one.opcode == "fusion" for one in computation.values())
        return target.opcode in FREE or not is_in_fusion

    def _written(self, one: Instruction, computation: Computation) -> int:
        if fused := self._fused(one):
            return self._written(next(reversed(fused.values())), fused)
        one = _before_bitcasts(one, computation)
        if one.opcode == "tuple":
            return sum(self._written(computation[name], computation) for name in one.operands)
        if one.opcode in UPDATE_OPERAND and self._is_in_place(one, computation):
            return computation[one.operands[UPDATE_OPERAND[one.opcode]]].bytes
        return one.bytes


def _before_bitcasts(one: Instruction, computation: Computation) -> Instruction:
    while one.opcode == "bitcast":
        one = computation[one.operands[0]]
    return one


def _instructions(body: str) -> Iterator[Instruction]:
    for line in body.splitlines():
        if not (found := INSTRUCTION.match(line)):
            raise ValueError(f"this line of the compiled program was not understood: {line[:200]}")
        name, shape, opcode, operands, attributes = found.groups()
        if opcode == "parameter":  # its only attribute of interest is its number
            yield Instruction(name, shape, opcode, [], operands)
        else:
            yield Instruction(name, shape, opcode, re.findall(r"%([\w.-]+)", operands), attributes)
