"""The loops that stand for a grid on the CPU: over blocks, and inside each over threads along z, y and x.

LLVM makes the innermost loop run several threads in the lanes of one vector, if neighbouring threads touch
neighbouring addresses. `i / width` hides that from it. Where the width is fixed, the loop is therefore cut
into *runs*: threads that share the quotient, which is to say one row.

    for i in block:                             for run in block:
        thread(i / width, i % width)     ->         for i in run:
                                                        thread(run, i - run * width)

A specialised module may have a second kernel for its interior blocks, which gets loops of its own.
"""

import itertools
import math
from collections.abc import Mapping

from mlsys_kit.binopt import ptx
from mlsys_kit.binopt.signature import HEADER

MIN_RUN = 4  # threads; a shorter run fills no vector

_SIZES = [f"%{name}.{axis}" for name in ("nctaid", "ntid") for axis in "xyz"]
_INDICES = [f"%{name}.{axis}" for name in ("ctaid", "tid") for axis in "xyz"]

INDEPENDENT = "!llvm.access.group !0"
"""Marks a load or a store as free of races with other threads, so that LLVM need not prove it."""

# The loader's time goes by the number of symbols, so each address holds two holes. It is scrambled, since the
# loader takes 0 and -1 for a missing symbol, and those are common values.
_SCRAMBLE = 0x5EED_FACE_3C6E_F372
# LLVM folds tests on what it takes for an address. Empty assembly hides where a hole came from.
_HOLES = """  %{0}.raw = call i64 asm "", "=r,0"(i64 ptrtoint (ptr @{0} to i64)) nounwind willreturn readnone
  %{0} = xor i64 %{0}.raw, {1}
  store i64 %{0}, ptr %{0}.at, align 4"""

_WORK = """
define void @work(i64 %begin, i64 %end, ptr %launch) nounwind {{
start:
  %copy = alloca [{size} x i8], align 32
  call void @llvm.memcpy.p0.p0.i64(ptr %copy, ptr %launch, i64 {size}, i1 false)
  %special = alloca [{count} x i32]
  call void @llvm.memcpy.p0.p0.i64(ptr %special, ptr %copy, i64 24, i1 false)
{setup}
  %columns = zext i32 %nctaid.x to i64
  %rows = zext i32 %nctaid.y to i64
  br label %block
block:
  %number = phi i64 [%begin, %start], [%following, %block.end]
  %x = urem i64 %number, %columns
  %rest = udiv i64 %number, %columns
  %y = urem i64 %rest, %rows
  %z = udiv i64 %rest, %rows
  %ctaid.x = trunc i64 %x to i32
  %ctaid.y = trunc i64 %y to i32
  %ctaid.z = trunc i64 %z to i32
{choice}
block.end:
  %following = add i64 %number, 1
  %more = icmp slt i64 %following, %end
  br i1 %more, label %block, label %done
done:
  ret void
}}
!0 = distinct !{{}}
!1 = distinct !{{!1, !{{!"llvm.loop.parallel_accesses", !0}}}}"""

_CHOICE = """  br i1 {is_interior}, label %interior, label %edge
interior:
  call void @"block {interior}"({arguments})
  br label %block.end
edge:
  call void @"block {kernel}"({arguments})
  br label %block.end"""

_BLOCK = """
define internal void @"block {kernel}"({arguments}) alwaysinline {{
block:
{setup}
{threads}
  ret void
}}"""

_THREADS = """  br label %tid.{axis}.loop
tid.{axis}.loop:
  %tid.{axis} = phi i32 [{first}, %{outer}], [%tid.{axis}.next, %{latch}]
{body}
  %tid.{axis}.next = add nuw nsw i32 %tid.{axis}, 1
  %tid.{axis}.more = icmp ult i32 %tid.{axis}.next, {last}
  br i1 %tid.{axis}.more, label %tid.{axis}.loop, label %tid.{axis}.end{hint}
tid.{axis}.end:"""

_RUNS = """  br label %run.loop
run.loop:
  %first = phi i32 [0, %tid.y.loop], [%last, %tid.x.end]
  %ctaid.x = load i32, ptr %ctaid.x.at
  %base = mul nuw nsw i32 %ctaid.x, %ntid.x
  %flat = add nuw nsw i32 %base, %first
  %run = udiv i32 %flat, {length}
  %into = urem i32 %flat, {length}
  %left = sub nuw nsw i32 {length}, %into
  %reach = add nuw i32 %first, %left
  %last = call i32 @llvm.umin.i32(i32 %reach, i32 %ntid.x)
  store i32 %run, ptr %run.at
{body}
  %run.more = icmp ult i32 %last, %ntid.x
  br i1 %run.more, label %run.loop, label %run.end
run.end:"""


def special(module: ptx.Module) -> list[str]:
    """What each word of the array that every function gets is called. The launch brings the first six."""
    return [*_SIZES, *_INDICES, "%run", *module.holes]


def symbols(module: ptx.Module, holes: Mapping[str, int]) -> dict[str, int]:
    """The addresses that put these values in the holes."""
    pairs = itertools.zip_longest(module.holes[::2], module.holes[1::2], fillvalue="")
    addresses = {low: (holes[low] | holes.get(high, 0) << 32) ^ _SCRAMBLE for low, high in pairs}
    if not {0, (1 << 64) - 1}.isdisjoint(addresses.values()):
        raise ptx.KernelError("LLVM's loader cannot patch these values in. Recompile instead.")
    return addresses


def run_length(kernel: ptx.Function) -> int:
    """The most threads in a row that every `.flat` division gives one quotient, or 0 if that is too few."""
    length = math.gcd(*(int(i.operands[2]) for i in kernel.instructions() if ".flat" in i.opcode))
    return length if length >= MIN_RUN else 0


def work(module: ptx.Module) -> str:
    """IR that defines `work`, for `hardware.threads`: it calls the kernel for a range of blocks."""
    kernel, interior = module.kernel, module.interior
    words = [name.removeprefix("%") for name in special(module)]
    *starts, size = (HEADER.size + offset for offset in ptx.offsets(kernel.parameters))
    places = [f"  %{name}.at = getelementptr i32, ptr %special, i32 {i}" for i, name in enumerate(words)]
    loads = [f"  {name} = load i32, ptr {name}.at" for name in _SIZES]
    setup = [*places, *(_HOLES.format(hole, _SCRAMBLE) for hole in module.holes[::2])]
    setup += [f"  store i32 {value}, ptr {name}.at" for name, value in module.sizes.items()] + loads
    setup += [f"  %at{start} = getelementptr i8, ptr %copy, i32 {start}" for start in starts]
    arguments = ", ".join(["ptr %special", *(f"ptr %at{start}" for start in starts)])
    choice, is_interior = [f"  store i32 {name}, ptr {name}.at" for name in _INDICES[:3]], "false"
    if interior:
        is_interior = "true"
        for axis in "xyz":
            if (count := module.sizes.get(f"%nctaid.{axis}", 0)) > 1:
                choice += [f"  %inside.{axis} = icmp ult i32 %ctaid.{axis}, {count - 1}"]
                choice += [f"  %all.{axis} = and i1 {is_interior}, %inside.{axis}"]
                is_interior = f"%all.{axis}"
    names = {"kernel": kernel.name, "interior": (interior or kernel).name}
    choice.append(_CHOICE.format(is_interior=is_interior, arguments=arguments, **names))
    parts = [_block(each, arguments, "\n".join(places + loads)) for each in (kernel, interior) if each]
    parts.append(
        _WORK.format(size=size, count=len(words) + 1, setup="\n".join(setup), choice="\n".join(choice))
    )
    parts += [f"@{hole} = external global [0 x i8], align 1" for hole in module.holes[::2]]
    return "\n".join(parts)


def _block(kernel: ptx.Function, arguments: str, setup: str) -> str:
    body = "".join(f"  store i32 {name}, ptr {name}.at\n" for name in _INDICES[3:])
    body += f'  call void @"ptx {kernel.name}"({arguments})'
    if length := run_length(kernel):
        body = _threads("x", "run.loop", "tid.x.loop", body, "%first", "%last")
        body = _RUNS.format(length=length, body=body)
    else:
        body = _threads("x", "tid.y.loop", "tid.x.loop", body)
    body = _threads("y", "tid.z.loop", "run.end" if length else "tid.x.end", body)
    body = _threads("z", "block", "tid.y.end", body)
    return _BLOCK.format(kernel=kernel.name, arguments=arguments, setup=setup, threads=body)


def _threads(axis: str, outer: str, latch: str, body: str, first: str = "0", last: str = "") -> str:
    """A loop that is entered from the label `outer`, and whose `body` ends under the label `latch`."""
    last, hint = last or f"%ntid.{axis}", ", !llvm.loop !1" if axis == "x" else ""
    return _THREADS.format(axis=axis, outer=outer, latch=latch, body=body, first=first, last=last, hint=hint)
