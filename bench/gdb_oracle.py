"""Runs inside gdb, for gdb_values.py: writes what gdb reads at each address, as the texts that stepdiff may print.

A value is a map from the path of each scalar in it (`.next`, `[2]`) to a list of texts, or to None if gdb cannot
read that scalar. A text that ends in `*` stands for all that start so.
"""

import json
import os
import struct

import gdb

Scalars = dict[str, list[str] | None]
ESCAPES = dict(zip(b"\a\b\t\n\v\f\r\\", "abtnvfr\\"))
COMPARED_BYTES = 200
COMPARED_ITEMS = 8


def escape(byte: int, quote: str) -> str:
    if byte in ESCAPES or chr(byte) == quote:
        return "\\" + ESCAPES.get(byte, quote)
    return chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"


def quoted(data: bytes, is_whole: bool) -> str:
    """Stops at the first byte beyond ASCII, whose spelling depends on its neighbours."""
    plain = next((data[:at] for at, byte in enumerate(data) if byte > 127), data)
    return '"' + "".join(escape(byte, '"') for byte in plain) + ('"' if is_whole and plain == data else "*")


def c_string(address: int) -> str:
    data = b""
    while len(data) < COMPARED_BYTES and 0 not in data:
        at = address + len(data)
        try:
            data += bytes(gdb.selected_inferior().read_memory(at, min(64, 4096 - at % 4096)))
        except (gdb.MemoryError, OverflowError):
            return f"{address:#x}<unreadable>"
    return quoted(data.split(b"\0")[0], 0 in data)


def is_char(kind: gdb.Type) -> bool:
    kind = kind.strip_typedefs()
    return kind.code in (gdb.TYPE_CODE_INT, gdb.TYPE_CODE_CHAR) and kind.sizeof == 1


def function_names(address: int) -> list[str]:
    """A function can have several symbols, so any name will do where gdb knows of one."""
    is_named = address != 0 and "<" in str(gdb.Value(address).cast(gdb.lookup_type("void").pointer()))
    return [f"<function>:{address:#x}"] + (["<function>:*"] if is_named else [])


def enum_texts(value: gdb.Value) -> list[str]:
    names = [field.name for field in value.type.strip_typedefs().fields() if field.enumval == int(value)]
    flags = str(value).strip("()").replace(" | ", "|").replace("unknown: ", "")
    return names or [str(int(value)), flags]


def add_pointer(value: gdb.Value, path: str, into: Scalars) -> None:
    address, target = int(value), value.type.strip_typedefs().target().strip_typedefs()
    into[path] = [f"{address:#x}"]
    if address == 0:
        return
    if is_char(target):
        into[path].append(c_string(address))
    elif target.code == gdb.TYPE_CODE_FUNC:
        into[path] = function_names(address)
    elif not path and (target.code in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION, gdb.TYPE_CODE_PTR)):
        try:
            gdb.selected_inferior().read_memory(address, 1)
        except (gdb.MemoryError, OverflowError):
            into[path].append(f"{address:#x}<unreadable>")
            return
        add(value.dereference(), "[0]" if target.code == gdb.TYPE_CODE_PTR else "", into)


def add_array(value: gdb.Value, path: str, into: Scalars) -> None:
    kind = value.type.strip_typedefs()
    low, high = kind.range()
    if not is_char(kind.target()):
        for index in range(low, min(high + 1, low + COMPARED_ITEMS)):
            add(value[index], f"{path}[{index}]", into)
    elif kind.sizeof == 0:
        into[path] = [c_string(int(value.address))]
    else:
        data = bytes(int(value[index]) & 255 for index in range(min(high + 1, COMPARED_BYTES)))
        is_whole = high < COMPARED_BYTES
        into[path] = [quoted(data.split(b"\0")[0], is_whole or 0 in data), quoted(data.rstrip(b"\0"), is_whole)]


def add(value: gdb.Value, path: str, into: Scalars) -> None:
    kind = value.type.strip_typedefs()
    try:
        if kind.code in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION):
            if "." not in path or path.endswith("<union>"):
                for field in kind.fields()[:64]:
                    is_union = field.type.strip_typedefs().code == gdb.TYPE_CODE_UNION
                    add(value[field], path + (f".{field.name}" if field.name else ".<union>" * is_union), into)
        elif kind.code == gdb.TYPE_CODE_ARRAY:
            add_array(value, path, into)
        elif value.is_optimized_out or "<synthetic pointer>" in value.format_string(max_elements=1):
            into[path] = None
        elif kind.code == gdb.TYPE_CODE_PTR:
            add_pointer(value, path, into)
        elif kind.code == gdb.TYPE_CODE_ENUM:
            into[path] = enum_texts(value)
        elif kind.code == gdb.TYPE_CODE_FLT:
            into[path] = [f"float {float(value) if kind.sizeof <= 8 else str(value).split('(')[0]} {kind.sizeof}"]
        elif kind.sizeof > 8:
            into[path] = [f"bits {int(value.format_string(format='x'), 16)}"]
        else:
            number = int(value.cast(gdb.lookup_type("unsigned char")) if kind.code == gdb.TYPE_CODE_BOOL else value)
            into[path] = [str(number)]
            if is_char(kind) or (kind.sizeof == 4 and "wchar_t" in str(value.type)):
                into[path].append("'" + escape(number & 255, "'") + "'" if is_char(kind) or 0 <= number < 128 else "'\\*")
    except (gdb.error, TypeError):
        into[path] = None


def variables(frame: gdb.Frame) -> dict[str, Scalars]:
    found: dict[str, Scalars] = {}
    block = frame.block()
    while block:
        for symbol in block:
            is_own = symbol.is_variable or symbol.is_argument or (symbol.is_constant and symbol.type.code != gdb.TYPE_CODE_ENUM)
            if is_own and symbol.name not in found and symbol.addr_class != gdb.SYMBOL_LOC_UNRESOLVED:
                found[symbol.name] = {}
                try:
                    add(symbol.value(frame), "", found[symbol.name])
                except gdb.error:
                    found[symbol.name] = {"": None}
        block = None if block.function else block.superblock
    return found


def is_innermost(frame: gdb.Frame) -> bool:
    """At the first address of inlined code, gdb pretends to be still in the caller, which may have the same name."""

    def extent(block: gdb.Block) -> tuple[int, int]:
        while block.function is None and block.superblock is not None:
            block = block.superblock
        return block.start, block.end

    try:
        return extent(frame.block()) == extent(gdb.block_for_pc(frame.pc()))
    except RuntimeError:
        return True


class Site(gdb.Breakpoint):
    def __init__(self, address: int, bias: int, hits: int) -> None:
        super().__init__(f"*{address + bias:#x}", internal=True)
        self.address, self.left = address, hits

    def stop(self) -> bool:
        if self.left > 0:
            frame = gdb.newest_frame()
            name = frame.name() if is_innermost(frame) else None
            print(json.dumps([self.address, name, variables(frame)]), file=OUTPUT)
        self.left -= 1
        SPENT.extend([self] * (self.left == 0))
        # Breakpoints can only be removed while the program is stopped, and that is slow, so it is done in batches.
        return self.left < -20


def bias_of(module: str) -> int:
    with open(module, "rb") as file:
        if struct.unpack("<16xH", file.read(18))[0] == 2:
            return 0
    with open(f"/proc/{gdb.selected_inferior().pid}/maps") as maps:
        return next(int(line.split("-")[0], 16) for line in maps if line.split()[-1] == module)


with open("job.json") as job_file:
    JOB = json.load(job_file)
SPENT: list[Site] = []
with open(JOB["output"], "w") as OUTPUT:
    for command in ["set startup-with-shell off", "set breakpoint always-inserted on", "unset environment"]:
        gdb.execute(command)
    for name, text in JOB["environment"].items():
        gdb.execute(f"set environment {name} {text}")
    gdb.execute(f"set disable-randomization {'off' if JOB['randomise'] else 'on'}")
    gdb.execute("starti")
    # Until the libraries are mapped, but before any of their code has run.
    gdb.execute("set stop-on-solib-events 1")
    while not any(os.path.realpath(loaded.filename) == JOB["module"] for loaded in gdb.objfiles()):
        gdb.execute("continue")
    gdb.execute("set stop-on-solib-events 0")
    BIAS = bias_of(JOB["module"])
    SITES = [Site(address, BIAS, JOB["hits"]) for address in JOB["addresses"]]
    while gdb.selected_inferior().pid:
        while SPENT:
            SPENT.pop().delete()
        gdb.execute("continue", to_string=True)
