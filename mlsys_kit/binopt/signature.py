"""Checks a launch's arguments against the kernel's parameters, and packs them as C would lay them out."""

import functools
import operator
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mlsys_kit.binopt import arithmetic, ptx
from mlsys_kit.binopt.analysis import DIMENSIONS
from mlsys_kit.binopt.source import Parameter, Program

HEADER = struct.Struct("=7I4x")
"""A packed launch starts with its grid, its block and its bytes of dynamic shared memory."""

_ELEMENTS = {
    "float": {torch.float32},
    "double": {torch.float64},
    "__half": {torch.float16},
    "__nv_bfloat16": {torch.bfloat16},
    "bool": {torch.bool},
    "char": {torch.int8, torch.uint8},
    "signed char": {torch.int8},
    "unsigned char": {torch.uint8},
    "short": {torch.int16},
    "int": {torch.int32},
    "long long": {torch.int64},
    # Torch has few operations on wide unsigned types, so their bits usually live in signed tensors.
    "unsigned short": {torch.uint16, torch.int16},
    "unsigned int": {torch.uint32, torch.int32},
    "unsigned long long": {torch.uint64, torch.int64},
}
_ELEMENTS |= {name: _ELEMENTS[f"{name} long"] for name in ("long", "unsigned long")}
_EVERY_DTYPE = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_MAYBE_POINTERS = (".u64", ".s64", ".b64")  # bare PTX does not always tell
_UNSIGNED_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}


def dimensions(configuration: tuple[Any, ...]) -> tuple[int, ...]:
    """The seven numbers of HEADER, from `blocks, threads` or `blocks, threads, shared_bytes`."""
    try:
        return _dimensions(configuration)
    except TypeError:
        raise TypeError(
            "Launch with kernel[blocks, threads], each an int or a tuple of up to three ints, "
            f"not {configuration!r}."
        ) from None


@functools.lru_cache(maxsize=1024)
def _dimensions(configuration: tuple[Any, ...]) -> tuple[int, ...]:
    try:
        blocks, threads, *shared = configuration
        grid, block = ([*sizes, 1, 1][: max(3, len(sizes))] for sizes in map(_as_tuple, (blocks, threads)))
        gx, gy, gz, bx, by, bz, shared_bytes = map(operator.index, (*grid, *block, *(shared or [0])))
    except ValueError:  # too few or too many
        raise TypeError from None
    if not (0 <= gx < 1 << 31 and 0 <= gy < 1 << 16 and 0 <= gz < 1 << 16):
        raise ValueError(
            f"A grid has 0 to 2**31 - 1 blocks along x and 0 to 65,535 along y and z, not {blocks}."
        )
    if min(bx, by, bz) < 1 or bx * by * bz > 1024 or bz > 64:
        raise ValueError(f"A block has 1 to 1,024 threads, at most 64 of them along z, not {threads}.")
    if not 0 <= shared_bytes <= 48 * 1024:
        raise ValueError(f"A block has 0 to 49,152 bytes of dynamic shared memory, not {shared_bytes}.")
    return gx, gy, gz, bx, by, bz, shared_bytes


def _as_tuple(sizes: Any) -> tuple[Any, ...]:
    return sizes if isinstance(sizes, tuple) and sizes else (sizes,)


class Signature:
    def __init__(self, program: Program) -> None:
        self.program = program
        parameters = program.parameters
        self.codes = {parameter.name: _code(parameter) for parameter in parameters}
        self._pointers = [(i, _dtypes(p)) for i, p in enumerate(parameters) if self.codes[p.name] == "P"]
        # `struct` would take anything for a bool or a struct, and a tensor's value for its address.
        self._lenient = any(self.codes[p.name][-1] in "?s" or p.type in _MAYBE_POINTERS for p in parameters)
        self.names = [
            *DIMENSIONS.values(),
            *(name for name, code in self.codes.items() if code[-1] not in "Ps"),
        ]
        whole, scalars, end = HEADER.format, "=6I8x", 0
        for parameter, start in zip(parameters, ptx.offsets(p.variable for p in parameters), strict=False):
            size, gap = parameter.variable.size_bytes, f"{start - end}x"
            whole += gap + self.codes[parameter.name].replace("P", "Q")
            scalars += gap + (_UNSIGNED_CODES[size] if parameter.name in self.names else f"{size}x")
            end = start + size
        self._pack = struct.Struct(whole).pack
        self.key = struct.Struct(scalars).unpack
        """The bits of the values called `names` in a packed launch. Unlike ==, bits tell 0.0 from -0.0."""

    def pack(self, sizes: tuple[int, ...], arguments: tuple[Any, ...]) -> tuple[torch.device | None, bytes]:
        """The tensors' device and the packed launch. This is on every launch's path; `_checked` is not."""
        values, device = list(arguments), None
        try:
            for index, dtypes in self._pointers:
                tensor = values[index]
                device = device or tensor.device
                if tensor.dtype not in dtypes or tensor.device != device or not tensor.is_contiguous():
                    break
                values[index] = tensor.data_ptr()
            else:
                if not self._lenient:
                    return device, self._pack(*sizes, *values)
        except (AttributeError, IndexError, TypeError, ValueError, OverflowError, RuntimeError, struct.error):
            pass
        device, values = self._checked(arguments)
        return device, self._pack(*sizes, *values)

    def bits(self, values: Mapping[str, Any]) -> dict[str, int]:
        """Values as a user writes them, as `key` gives them."""
        if unknown := [name for name in values if name not in self.names]:
            raise ValueError(
                f"{self.program.name} has no scalar called {unknown[0]!r}. It has: {', '.join(self.names)}."
            )
        codes = {name: self.codes.get(name, "I") for name in values}
        packed = {
            name: struct.pack("=" + codes[name], self._scalar(name, value)) for name, value in values.items()
        }
        return {name: int.from_bytes(content, "little") for name, content in packed.items()}

    def readable(self, bits: Mapping[str, int]) -> dict[str, Any]:
        """The inverse of `bits`."""
        formats = {name: struct.Struct("=" + self.codes.get(name, "I")) for name in bits}
        return {
            name: form.unpack(bits[name].to_bytes(form.size, "little"))[0] for name, form in formats.items()
        }

    def _checked(self, arguments: Sequence[Any]) -> tuple[torch.device | None, list[Any]]:
        parameters, kernel = self.program.parameters, self.program.name
        if len(arguments) != len(parameters):
            missing = [parameter.name for parameter in parameters[len(arguments) :]]
            raise TypeError(
                f"{kernel}({', '.join(self.codes)}) takes {len(parameters)} arguments, not {len(arguments)}."
                + (f" Missing: {', '.join(missing)}." if missing else "")
            )
        values, first = [], None
        for parameter, argument in zip(parameters, arguments, strict=True):
            name, is_pointer = parameter.name, self.codes[parameter.name] == "P"
            if isinstance(argument, torch.Tensor) and (is_pointer or parameter.type in _MAYBE_POINTERS):
                first = first or (name, argument.device)
                if argument.dtype not in _dtypes(parameter):
                    raise TypeError(
                        f"`{name}` of {kernel} is a {parameter.type}, but got a {argument.dtype} tensor."
                    )
                if argument.device != first[1]:
                    raise ValueError(
                        f"`{name}` of {kernel} is on {argument.device}, but `{first[0]}` is on {first[1]}."
                    )
                if argument.layout != torch.strided or not argument.is_contiguous():
                    raise ValueError(
                        f"`{name}` of {kernel} is not contiguous. Pass a dense, contiguous tensor."
                    )
                values.append(argument.data_ptr())
            elif is_pointer and argument is not None:
                raise TypeError(
                    f"`{name}` of {kernel} needs a tensor or None, not {type(argument).__name__}."
                )
            else:
                values.append(0 if is_pointer else self._scalar(name, argument))
        return first[1] if first else None, values

    def _scalar(self, name: str, value: Any) -> Any:
        code = self.codes.get(name, "I")
        spelling = next((p.type for p in self.program.parameters if p.name == name), "unsigned int")
        size = struct.calcsize("=" + code)
        try:
            # PTX has forgotten the sign.
            if spelling.startswith(".") and code in "bhiq" and 0 <= operator.index(value) < 1 << 8 * size:
                value = arithmetic.as_integer(operator.index(value), f"s{8 * size}")
            struct.pack("=" + code, value)
            if (code == "?" and value not in (0, 1)) or (code[-1] == "s" and len(value) != size):
                raise ValueError
        except (TypeError, ValueError, OverflowError, RuntimeError, struct.error):
            wanted = f"{spelling} (pass its {size} bytes)" if code[-1] == "s" else spelling
            got = "a tensor" if isinstance(value, torch.Tensor) else repr(value)[:40]
            raise TypeError(
                f"`{name}` of {self.program.name} has type {wanted}, which cannot hold {got}."
            ) from None
        return value


def _code(parameter: Parameter) -> str:
    """The parameter's letter in a `struct` format, with P for a pointer."""
    variable = parameter.variable
    if "[" in variable.declaration:
        return f"{variable.size_bytes}s"
    if "*" in parameter.type:
        return "P"
    if variable.type[0] == "f":
        return {2: "e", 4: "f", 8: "d"}[variable.size_bytes]
    if parameter.type == "bool":
        return "?"
    code = _UNSIGNED_CODES[variable.size_bytes]
    return code if "unsigned" in parameter.type else code.lower()


def _dtypes(parameter: Parameter) -> set[torch.dtype]:
    """What a pointer may point to. `float4` is floats; `void` or a struct could be anything."""
    bare = re.sub(r"\b(const|volatile|__restrict__)\b|(?<=[a-z])[234]\b", "", parameter.type)
    return _ELEMENTS.get(bare.replace("*", "", 1).strip(), _EVERY_DTYPE)
