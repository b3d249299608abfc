"""Reads memory traffic and collectives off the text of a compiled XLA program."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)", re.MULTILINE)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+([0-9]+)\w*)\[([0-9,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")
_CALLED = re.compile(
    r"(?:body=|branch_computations=\{|(?:true|false)_computation=|to_apply=|calls=)((?:%[\w.-]+(?:, )?)+)"
)
_REPEATS = re.compile(r'"known_trip_count":\{"n":"([0-9]+)"')

_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_CONTROL_FLOW = ("while", "conditional", "call", "async-start")
_NO_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all")


class Buffer(NamedTuple):
    elements: int
    bytes: int


class Kernel(NamedTuple):
    """Describes one operation that a device runs."""

    name: str
    opcode: str
    inputs: list[Buffer]
    outputs: list[Buffer]
    repeats: int  # Above 1 inside a loop.

    @property
    def traffic_bytes(self) -> int:
        """The bytes that the kernel reads and writes, as if there were no cache."""
        return self.repeats * sum(buffer.bytes for buffer in self.inputs + self.outputs)

    @property
    def is_collective(self) -> bool:
        return self.opcode in _COLLECTIVES

    @property
    def payload(self) -> list[Buffer]:
        """The arrays that a collective reduces or assembles, each at its full size."""
        return self.outputs[-len(self.inputs) :] if self.opcode == "all-gather" else self.inputs


def kernels(text: str) -> list[Kernel]:
    """Lists every kernel of the program. Both branches of a condition count."""
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}

    def run(computation: str, repeats: int) -> Iterator[Kernel]:
        results: dict[str, list[Buffer]] = {}
        for name, shape, opcode, operands, attributes in _INSTRUCTION.findall(bodies[computation]):
            results[name] = outputs = _buffers(shape)
            if opcode in _CONTROL_FLOW:
                loop = _REPEATS.search(attributes)
                for called in _NAME.findall(" ".join(_CALLED.findall(attributes))):
                    yield from run(called, repeats * (int(loop[1]) if loop else 1))
            elif opcode not in _NO_KERNEL and not opcode.endswith("-done"):
                inputs = [buffer for operand in set(_NAME.findall(operands)) for buffer in results[operand]]
                if opcode == "custom-call" and len(outputs) > 1:
                    outputs = outputs[:-1]  # cuBLAS and cuDNN also return the workspace that they were offered.
                yield Kernel(name, opcode.removesuffix("-start"), inputs, outputs, repeats)

    return list(run(next(name for entry, name, _ in computations if entry), 1))


def _buffers(shape: str) -> list[Buffer]:
    counts = ((math.prod(map(int, filter(None, sizes.split(",")))), bits) for bits, sizes in _ARRAY.findall(shape))
    return [Buffer(count, count * int(bits or 8) // 8) for count, bits in counts]
