"""From CUDA C or PTX to a parsed kernel whose parameters have names and types."""

import functools
import re
from dataclasses import dataclass, replace
from pathlib import Path

from mlsys_kit.binopt import ptx
from mlsys_kit.binopt.ptx import KernelError
from mlsys_kit.hardware import cuda

MAX_SOURCE_CHARACTERS = 4_000_000
BUILT_IN = Path(__file__).parent / "kernels"

_FILE = "kernel.cu"
_C_HEADERS = ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib")
_HEADERS = [
    "cuda.h",
    "cuda_runtime.h",
    "algorithm",
    "limits",
    *(form.format(name) for name in _C_HEADERS for form in ("{}.h", "c{}")),
]
_NO_HOST_CODE = (
    "\nOnly device code is compiled: leave out `main`, launchers and their headers. "
    'For your own headers or the CUDA Toolkit\'s, pass flags=["-Ifolder"].'
)
# PTX forgets C's types, so the compiler is asked to spell them into a string. Taking the kernel's address
# instantiates it, if it is a template, and shows its mangled name.
_SIGNATURE = """
#line 1 "name"
template <class Kernel> __device__ const char* binopt_spell() { return __PRETTY_FUNCTION__; }
extern "C" __global__ void binopt_signature(const void** out) {
  auto kernel = &NAME; out[0] = binopt_spell<decltype(kernel)>(); out[1] = (const void*)kernel;
}
"""


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # as C spells it, or as PTX does: `const float *`, `.u32`
    variable: ptx.Variable


@dataclass(frozen=True)
class Program:
    name: str
    source: str
    module: ptx.Module
    parameters: tuple[Parameter, ...]

    def where(self, line: int) -> str:
        text = self.source.split("\n")[line - 1 : line]
        return f"line {line} of {self.name}, `{text[0].strip()}`" if text else self.name


def built_in(name: str) -> str:
    """The CUDA C of one of our own kernels."""
    sources = {path.stem: path for path in sorted(BUILT_IN.glob("*.cu"))}
    if name not in sources:
        raise KernelError(f"No built-in kernel is called {name!r}. There are: {', '.join(sources)}")
    return sources[name].read_text(encoding="utf-8")


@functools.lru_cache(maxsize=32)
def read(source: str, name: str, flags: tuple[str, ...] = ()) -> Program:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise KernelError(
            f"The source has {len(source):,} characters; the limit is {MAX_SOURCE_CHARACTERS:,}."
        )
    if "\0" in source:
        raise KernelError("The source holds a NUL character. Was a UTF-16 file read as UTF-8?")
    if re.fullmatch(r"[^\n;{]*\.(cu|cuh|ptx)", source):
        raise KernelError(f"source is the kernel's text, not a file name. Read {source} first.")
    source = re.sub(r"\r\n?", "\n", source.removeprefix("\ufeff"))
    if re.search(r"^[ \t]*\.version\s+\d", source, re.MULTILINE):
        return _from_ptx(source, name)
    modules = ptx.parse(to_ptx(source, name, flags), _FILE)
    probe = modules.pop("binopt_signature")
    mentioned = probe.kernel.names()
    if not mentioned & modules.keys():
        raise KernelError(f"{name} is not a __global__ function.")
    (module,) = (modules[known] for known in mentioned & modules.keys())
    (spelling,) = (probe.variables[known] for known in mentioned & probe.variables.keys())
    types = _arguments(
        bytes(map(int, spelling.initial)).decode().replace("__nv_bool", "bool").partition("(*)(")[2]
    )
    module = replace(module, preamble=module.preamble.replace(f"{spelling.declaration};", ""))
    variables = module.kernel.parameters
    names = _parameter_names(source, name, len(variables)) or [f"param_{i}" for i in range(len(variables))]
    return Program(name, source, module, tuple(map(Parameter, names, types, variables)))


def to_ptx(source: str, name: str, flags: tuple[str, ...] = ()) -> str:
    if cuda.nvrtc_version() is None:
        shipped = {built_in(path.stem): path for path in BUILT_IN.glob("*.ptx") if path.stem == name}
        if source in shipped and not flags:
            return shipped[source].read_text(encoding="utf-8")
        raise KernelError(
            "CUDA C needs NVRTC, which comes with torch's CUDA build and does not exist on macOS. "
            "PTX, as from `nvcc -ptx`, and the built-in kernels run without it."
        )
    if not re.fullmatch(r"[\w:<>, *-]+", name):
        raise KernelError(f"{name!r} is not the name of a kernel.")
    # The oldest architecture that every NVRTC knows, unless the flags ask for more: its PTX runs on any card.
    arch = next((flag.partition("=")[2] for flag in flags if flag.startswith("-arch=")), "compute_75")
    options = [flag for flag in flags if not flag.startswith("-arch=")]
    options += [
        "-lineinfo",
        "--pre-include=implicit.h",
        *([f"-I{folder}"] if (folder := cuda.header_folder()) else []),
    ]
    headers = dict.fromkeys(_HEADERS, (BUILT_IN / "standard.h").read_text(encoding="utf-8"))
    headers["implicit.h"] = (BUILT_IN / "implicit.h").read_text(encoding="utf-8")
    whole = source + _SIGNATURE.replace("NAME", name)
    try:
        text = cuda.compile_source(whole, arch, *options, output="ptx", name=_FILE, headers=headers).decode()
    except cuda.CudaError as error:
        if not re.search(r"^name\(\d+\): error", str(error), re.MULTILINE) or f"{_FILE}(" in str(error):
            host_code = re.search("host functions are not allowed|cannot open source file", str(error))
            raise KernelError(f"{name} does not compile:\n{error}{_NO_HOST_CODE * bool(host_code)}") from None
        known = ", ".join(re.findall(r"__global__[^;{]*?(?<![\w])([A-Za-z]\w*)\s*\(", source)) or "none"
        raise KernelError(
            f"The source has no single kernel called {name}. It has: {known}. "
            "Name a template with its arguments, as in `scale<float>`."
        ) from None
    return re.sub(r'(\.file\s+\d+\s+")[^"]*[/\\]', r"\1", text)  # no folder of this machine


def _from_ptx(source: str, name: str) -> Program:
    modules = ptx.parse(source)
    matches = [known for known in modules if known == name or known.startswith(f"_Z{len(name)}{name}")]
    if len(matches) != 1:
        raise KernelError(
            f"The PTX has no single kernel called {name}. It has: {', '.join(modules) or 'none'}."
        )
    kernel = modules[matches[0]].kernel
    addresses = {i.operands[-1] for i in kernel.instructions() if i.opcode.startswith("cvta.to.global")}
    addresses |= {ptx.address(o)[0] for i in kernel.instructions() for o in i.operands if o.startswith("[")}
    loads = (i.operands for i in kernel.instructions() if i.opcode.startswith("ld.param"))
    pointers = {ptx.address(operands[-1])[0] for operands in loads if operands[0] in addresses}

    def spelling(variable: ptx.Variable) -> str:
        if "[" in variable.declaration:
            return "struct"
        return (
            "void *" if variable.name in pointers or ".ptr" in variable.declaration else f".{variable.type}"
        )

    parameters = (
        Parameter(variable.name.removeprefix(f"{kernel.name}_"), spelling(variable), variable)
        for variable in kernel.parameters
    )
    return Program(name, source, modules[kernel.name], tuple(parameters))


def _arguments(text: str) -> list[str]:
    """The comma-separated parts of `text`, up to the parenthesis that closes the list."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "(<[") - (character in ")>]")
        if depth < 0:
            break
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def _parameter_names(source: str, name: str, count: int) -> list[str] | None:
    """Names are in no compiler output, so they are read from the text. None if a macro hides them."""
    code = re.sub(r"//[^\n]*|/\*.*?\*/", " ", source, flags=re.DOTALL)
    bare = re.escape(name.partition("<")[0].rpartition("::")[2])
    for found in reversed(list(re.finditer(rf"__global__[^;{{]*?\b{bare}\s*\(", code))):
        parts = (re.sub(r"=.*|\[.*", "", part, flags=re.DOTALL) for part in _arguments(code[found.end() :]))
        names = [words[-1] for part in parts if len(words := re.findall(r"\w+", part)) > 1]
        if len(set(names)) == count:
            return names
    return None


def refresh_built_ins() -> None:
    """Write the PTX that ships for machines without NVRTC. Run it after editing a built-in kernel."""
    for path in BUILT_IN.glob("*.cu"):
        path.with_suffix(".ptx").write_text(to_ptx(built_in(path.stem), path.stem), encoding="utf-8")
