"""A whole program as one LLVM function, `i64 @run(ptr %slots)`, which returns 0 or the number of a failure.

It is entered with the GIL, lets go of it, and takes it back now and then to look for an interrupt. All its
state is in its table of slots, its frame and its arena, so several threads may run it at once.
"""

from collections.abc import Iterable
from dataclasses import replace

from mlsys_kit.schedule.cpu.builder import Builder, Int
from mlsys_kit.schedule.cpu.generate import Function
from mlsys_kit.schedule.native import costs, ir, memory, points
from mlsys_kit.schedule.native.ir import Block, Buffer
from mlsys_kit.schedule.native.loops import Loops
from mlsys_kit.schedule.native.statements import Statements
from mlsys_kit.schedule.native.writer import ALIGNMENT_BYTES, aligned

# The first slots. Stacks grow in a chain of chunks, each of which starts with the address of the one before.
CHUNK, CURSOR, LIMIT, CULPRIT, FIRST_ARGUMENT = range(5)
FIRST_CHUNK_BYTES, MAX_CHUNK_BYTES = 2**16, 2**24
CHECK_SIGNALS_EVERY_NS = 20_000_000
PYTHON_FUNCTIONS = ["PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals"]
PYTHON_FUNCTIONS += ["PyMem_RawMalloc", "PyMem_RawFree"]
_OUT_OF_MEMORY = ir.Failure(MemoryError, "a native loop could not get memory for its values")


class Control(Builder):
    def __init__(self, program: Block, arguments: Iterable[Buffer]) -> None:
        super().__init__()
        self.statements, self.failures = Statements(), [_OUT_OF_MEMORY]
        self._starts, self._arena_bytes = memory.place(program, arguments)
        self._places, self._frame = {ir.SLOTS: "%slots"}, list[str]()
        self._shares: list[str] = []  # the functions that threads run
        self._status, self._fuel, self._chunk_bytes = (self._variable() for _ in range(3))
        self._set(self._status, 0)
        self._set(self._fuel, CHECK_SIGNALS_EVERY_NS)
        self._set(self._chunk_bytes, FIRST_CHUNK_BYTES)
        self._thread = self.call("ptr", "PyEval_SaveThread")
        allocated = self.call("ptr", "PyMem_RawMalloc", ("i64", "%arena_bytes"))
        self._stop(self.emit(f"icmp ne ptr {allocated}, null"), _OUT_OF_MEMORY, "0")
        past = self.offset("i8", allocated, ALIGNMENT_BYTES - 1)
        self._arena = self.call("ptr", "llvm.ptrmask.p0.i64", ("ptr", past), ("i64", -ALIGNMENT_BYTES))
        self._emit_block(program)
        self._go("exit", "exit")
        self.call("void", "PyMem_RawFree", ("ptr", allocated))
        self.call("void", "PyEval_RestoreThread", ("ptr", self._thread))
        self.do(f"ret i64 {self._get(self._status)}")

    @property
    def source(self) -> str:
        frame = [*self._frame, f"  %arena_bytes = add i64 {self._arena_bytes}, {ALIGNMENT_BYTES}"]
        lines = ["define i64 @run(ptr %slots) nounwind {", self.lines[0], *frame, *self.lines[1:], "}"]
        return self.statements.source("\n".join([*self._shares, *lines]), self.declarations)

    def _emit_block(self, block: Block) -> None:
        for each in block:
            match each:
                case ir.Fused():
                    self._assign(each)
                case ir.Reduce():
                    self._reduce(each)
                case ir.Allocate():
                    self._allocate(each)
                case ir.Branch():
                    self._branch(each)
                case ir.Loop():
                    self._loop(each)

    def _assign(self, group: ir.Fused) -> None:
        outside = points.Point(self, self._place, {})
        if not group.parts[0].target.shape:
            return outside.run(group, self._stop)
        loops = Loops(group, self.statements.device.vector_bytes)
        starts = loops.starts(outside)
        if not (costs.uses_threads(group) and loops.steps > 1):
            return loops.emit(self, self._place, self._stop, starts, 0, loops.steps)
        table, work, name = self._variable(len(starts)), Builder(), f"@share{len(self._shares)}"
        for number, (view, start) in enumerate(starts.items()):
            self.do(f"store ptr {start}, ptr {self.offset('ptr', table, number)}")
            starts[view] = work.emit(f"load ptr, ptr {work.offset('ptr', '%starts', number)}")
        loops.emit(work, self._place, self._stop, starts, "%begin", "%end")
        heading = f"define internal void {name}(i64 %begin, i64 %end, ptr %starts) nounwind {{"
        self._shares.append("\n".join([heading, *work.lines, "  ret void", "}"]))
        self.declarations |= work.declarations
        self.call(
            "i32", "parallel_for", ("i64", 0), ("i64", loops.steps), ("i64", 1), ("ptr", name), ("ptr", table)
        )

    def _reduce(self, reduction: ir.Reduce) -> None:
        target = reduction.target
        in_place = any(view.buffer is target.buffer for view in memory.reads(reduction))
        if found := self.statements.call(reduction, in_place):
            return self._call(*found)
        spare = Buffer(target.dtype, target.buffer.size)
        self._starts[spare] = aligned(self._arena_bytes, spare.size_bytes)
        self._arena_bytes = self._starts[spare] + spare.size_bytes
        copy = ir.Assign(target.buffer.view([spare.size]), spare.view([spare.size]))
        self._emit_block([replace(reduction, target=replace(target, buffer=spare)), ir.Fused([copy])])

    def _call(self, function: Function, views: list[ir.View]) -> None:
        point = points.Point(self, self._place, {})
        call = f"call void @{function.name}({', '.join(f'ptr {point.start(view)}' for view in views)})"
        if not any("@malloc" in declaration for declaration in function.declarations):
            return self.do(call)
        before = self._get(f"@{function.failures}")
        self.do(call)
        self._stop(
            self.emit(f"icmp eq i64 {before}, {self._get(f'@{function.failures}')}"), _OUT_OF_MEMORY, "0"
        )

    def _branch(self, branch: ir.Branch) -> None:
        true, false, after = self._labels("true", "false", "merge")
        self._fork(self._holds(branch.predicate), true, false)
        self._emit_block(branch.blocks[0])
        self._go(after, false)
        self._emit_block(branch.blocks[1])
        self._go(after, after)

    def _loop(self, loop: ir.Loop) -> None:
        test, body, poll, after = self._labels("test", "body", "poll", "done")
        pushes = any(isinstance(each, ir.Allocate) for each in ir.instructions([loop]))
        heap = [self._slot(k) for k in (CHUNK, CURSOR, LIMIT)] if pushes and not loop.keeps_stacks else []
        mark = [self._get(slot) for slot in heap]
        self._go(test, test)
        self._emit_block(loop.blocks[0])
        self._fork(self._holds(loop.predicate), body, after)
        self._emit_block(loop.blocks[1])
        if heap:
            self._free_chunks_after(mark[0])
            for slot, value in zip(heap, mark, strict=True):
                self._set(slot, value)
        trip_ns = 1 + int(1e9 * sum(map(costs.time_s, ir.instructions([loop]))))
        self._set(self._fuel, fuel := self.emit(f"sub i64 {self._get(self._fuel)}, {trip_ns}"))
        self._fork(self.emit(f"icmp slt i64 {fuel}, 0"), poll, test, rarely=True)
        self._set(self._fuel, CHECK_SIGNALS_EVERY_NS)
        self.call("void", "PyEval_RestoreThread", ("ptr", self._thread))
        raised = self.call("i32", "PyErr_CheckSignals")  # ctypes raises what a handler leaves set
        self.call("ptr", "PyEval_SaveThread")
        self.do(f"br i1 {self.emit(f'icmp ne i32 {raised}, 0')}, label %exit, label %{test}")
        self._start(after)

    def _allocate(self, allocation: ir.Allocate) -> None:
        size_bytes = aligned(allocation.size_bytes, allocation.size_bytes)
        grow, enough = self._labels("grow", "enough")
        cursor, limit, chunk = (self._slot(k) for k in (CURSOR, LIMIT, CHUNK))
        slack = ALIGNMENT_BYTES  # to align an entry that follows a small one
        room = self.emit(f"sub i64 {self._get(limit)}, {self._get(cursor)}")
        self._fork(self.emit(f"icmp slt i64 {room}, {size_bytes + slack}"), grow, enough, rarely=True)
        usual = self._get(self._chunk_bytes)
        self._set(self._chunk_bytes, self.at_most(self.linear((usual, 2)), MAX_CHUNK_BYTES))
        chunk_bytes = self.linear((usual, 1), (size_bytes, 1))
        memory_ = self.call("ptr", "PyMem_RawMalloc", ("i64", chunk_bytes))
        self._stop(self.emit(f"icmp ne ptr {memory_}, null"), _OUT_OF_MEMORY, "0")
        self._set(memory_, self._get(chunk))
        self._set(chunk, address := self.emit(f"ptrtoint ptr {memory_} to i64"))
        self._set(cursor, self.linear((address, 1), (8, 1)))
        self._set(limit, self.linear((address, 1), (chunk_bytes, 1)))
        self._go(enough, enough)
        entry = self._get(cursor)
        if size_bytes >= ALIGNMENT_BYTES:
            entry = self.emit(
                f"and i64 {self.linear((entry, 1), (ALIGNMENT_BYTES - 1, 1))}, -{ALIGNMENT_BYTES}"
            )
        self._set(self._place(allocation.entry), entry)
        self._set(cursor, self.linear((entry, 1), (size_bytes, 1)))

    def _free_chunks_after(self, kept: str) -> None:
        test, free, after = self._labels("newer", "free", "freed")
        self._go(test, test)
        latest = self._get(self._slot(CHUNK))
        self._fork(self.emit(f"icmp ne i64 {latest}, {kept}"), free, after)
        pointer = self.emit(f"inttoptr i64 {latest} to ptr")
        self._set(self._slot(CHUNK), self._get(pointer))
        self.call("void", "PyMem_RawFree", ("ptr", pointer))
        self._set(self._chunk_bytes, FIRST_CHUNK_BYTES)
        self._go(test, after)

    def _stop(self, holds: str, failure: ir.Failure, culprit: str) -> None:
        if failure not in self.failures:
            self.failures.append(failure)
        failed, fine = self._labels("failed", "fine")
        self._fork(self.emit(f"xor i1 {holds}, true"), failed, fine, rarely=True)
        self._set(self._status, self.failures.index(failure) + 1)
        self._set(self._slot(CULPRIT), culprit)
        self._go("exit", fine)

    def _place(self, buffer: Buffer) -> str:
        if buffer in self._starts:
            return self.offset("i8", self._arena, self._starts[buffer])
        assert buffer.size == 1, "a buffer is read that nothing writes"
        return self._places.get(buffer) or self._places.setdefault(buffer, self._variable())

    def _holds(self, predicate: ir.View) -> str:
        return points.Point(self, self._place, {}).scalar(predicate)

    def _variable(self, words: int = 1) -> str:
        self._frame.append(f"  %cell{len(self._frame)} = alloca i64, i64 {words}")
        return f"%cell{len(self._frame) - 1}"

    def _slot(self, number: int) -> str:
        return self.offset("i64", "%slots", number)

    def _get(self, pointer: str) -> str:
        return self.emit(f"load i64, ptr {pointer}")

    def _set(self, pointer: str, value: Int) -> None:
        self.do(f"store i64 {value}, ptr {pointer}")

    def _labels(self, *stems: str) -> list[str]:
        number = next(self._numbers)
        return [f"{stem}{number}" for stem in stems]

    def _go(self, target: str, following: str) -> None:
        self.do(f"br label %{target}")
        self._start(following)

    def _fork(self, test: str, if_true: str, if_false: str, rarely: bool = False) -> None:
        """What is written next is the block `if_true`."""
        weights = ', !prof !{!"branch_weights", i32 1, i32 10000}' if rarely else ""
        self.do(f"br i1 {test}, label %{if_true}, label %{if_false}{weights}")
        self._start(if_true)
