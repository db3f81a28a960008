"""Finds the instructions that one call executes, by running one_call.cpp under qemu."""

import re
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# Instructions that run one after the other, and end with a branch.
Block = tuple[str, ...]
# The blocks that each function executed, in their order.
Trace = dict[str, list[Block]]


@dataclass(frozen=True)
class Call:
    """The arguments of one_call.cpp."""

    stores: str
    arithmetic: str
    heads: int
    queries: int
    tokens: int

    def words(self) -> list[str]:
        return [self.stores, self.arithmetic, *map(str, (self.heads, self.queries, self.tokens))]


def straightened(instruction: str) -> list[str]:
    """As llvm-mca should see it. That takes a call to be slow, and has the step of an address wait
    for the data that is stored there, which a CPU does not."""
    instruction = re.sub(r"0x\w+ <.*", "start", instruction).split("//")[0].strip()
    instruction = re.sub(r"^bl(r?)\t", r"b\1\t", re.sub("^ret$", "br\tx30", instruction))
    if stepping := re.fullmatch(r"(st.*\[(x\d+|sp)\]), (\S+)", instruction):
        store, address, step = stepping.groups()
        return [store, f"add\t{address}, {address}, {step}"]
    return [instruction]


@cache
def disassemble(program: Path) -> dict[int, tuple[str, str]]:
    """The function and the instruction at each address."""
    command = ["llvm-objdump", "--disassemble", "--demangle", "--no-show-raw-insn", str(program)]
    code, function = {}, ""
    for line in subprocess.check_output(command, text=True).splitlines():
        if line.endswith(">:"):
            function = re.sub(r"kvattn::(detail::)?(\w*neon\w*::)?", "", line[18:-2])
        elif line.startswith(" "):
            address, _, instruction = line.partition(":")
            code[int(address, 16)] = (function, instruction)
    return code


@cache
def trace(program: Path, call: Call) -> Trace:
    """The program's name is the instruction set that it must use."""
    command = ["qemu-aarch64", "-cpu", "max", "-d", "in_asm,exec,nochain", str(program)]
    run = subprocess.run([*command, *call.words()], capture_output=True, text=True, check=False)
    if run.returncode != 0 or run.stdout.strip() != program.name:
        errors = re.findall(r"^(?:kvattn|usage|qemu).*", run.stderr, re.MULTILINE)
        raise SystemExit(f"{program.name} failed on {call}: {run.stdout.strip()} {errors}")

    code = disassemble(program)
    addresses = {}  # of each block that qemu translated
    for listing in re.findall(r"^IN:.*\n((?:0x.*\n)+)", run.stderr, re.MULTILINE):
        own = [int(line.partition(":")[0], 16) for line in listing.splitlines()]
        addresses[own[0]] = own

    @cache
    def block_at(start: str) -> tuple[str, Block]:
        own = addresses[int(start, 16)]
        return code[own[0]][0], tuple(x for at in own for x in straightened(code[at][1]))

    marked = re.split(r"\] trace_mark\n", run.stderr)[1]
    functions: Trace = defaultdict(list)
    for start in re.findall(r"^Trace .{,24} \[\w+/(\w+)/", marked, re.MULTILINE):
        function, block = block_at(start)
        functions[function].append(block)
    return functions
