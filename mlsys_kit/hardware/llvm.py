"""LLVM IR to machine code for this CPU, with no compiler on the PATH."""

import functools
import itertools
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

_library_numbers = itertools.count()
_linking = threading.Lock()


@functools.cache
def host() -> tuple[str, str]:
    """The CPU's name and its features, as LLVM spells them."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _target_machine() -> Any:
    cpu, features = host()
    return llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=3, jit=True)


def compile_object(ir: str, speed_level: int = 0) -> bytes:
    """An object file. `speed_level` 1 to 3 runs LLVM's optimiser first; at 0 the IR is taken as written."""
    machine = _target_machine()
    module = llvm.parse_assembly(ir, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    if speed_level:
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level))
        passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


@functools.cache
def _jit() -> Any:
    return llvm.create_lljit_compiler(_target_machine())


def load_object(code: bytes, exports: Iterable[str], symbols: Mapping[str, int] | None = None) -> Any:
    """Link an object file into this process, giving its undefined `symbols` these addresses.

    The result maps each export to its address. The code stays loaded while the result is referenced.
    """
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in (symbols or {}).items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    with _linking:
        return builder.link(_jit(), f"library{next(_library_numbers)}")
