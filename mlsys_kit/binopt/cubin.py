"""Patching a cubin: an ELF file whose relocations say which bytes each hole's value belongs in."""

import io
import struct
from collections.abc import Mapping
from dataclasses import dataclass

from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import SymbolTableSection

from mlsys_kit.binopt.holes import PREFIX

# R_CUDA_ABS32_LO_32: the low 32 bits of an address go in the second word of a 128-bit instruction.
LOW_WORD_AT_BIT_32 = 56
_SECTION_SIZE_AT = 32  # in an ELF64 section header


class Unpatchable(Exception):
    """The compiler placed a hole in a way that we cannot fill, so the variant has to be recompiled."""


@dataclass(frozen=True)
class Cubin:
    image: bytes  # without the holes' relocations, or the driver would fill the holes again
    sites: tuple[tuple[str, int], ...]  # a hole, and where in the file it is used

    @staticmethod
    def of(template: bytes) -> "Cubin":
        elf, image, sites = ELFFile(io.BytesIO(template)), bytearray(template), []
        for index, section in enumerate(elf.iter_sections()):
            if not isinstance(section, RelocationSection):
                continue
            symbols, code = (elf.get_section(section[link]) for link in ("sh_link", "sh_info"))
            assert isinstance(symbols, SymbolTableSection)
            start, step, kept = section["sh_offset"], section["sh_entsize"], b""
            for number, relocation in enumerate(section.iter_relocations()):
                name, kind = symbols.get_symbol(relocation["r_info_sym"]).name, relocation["r_info_type"]
                offset = code["sh_offset"] + relocation["r_offset"] + 4
                if not name.startswith(PREFIX):
                    kept += template[start + number * step :][:step]
                elif (
                    kind != LOW_WORD_AT_BIT_32
                    or relocation.entry.get("r_addend")
                    or any(image[offset : offset + 4])
                ):
                    raise Unpatchable(
                        f"{name} has a relocation of type {kind} that we do not know how to apply"
                    )
                else:
                    sites.append((name, offset))
            image[start : start + len(kept)] = kept
            struct.pack_into(
                "<Q", image, elf["e_shoff"] + index * elf["e_shentsize"] + _SECTION_SIZE_AT, len(kept)
            )
        return Cubin(bytes(image), tuple(sorted(sites, key=lambda site: site[1])))

    def patched(self, holes: Mapping[str, int]) -> bytes:
        image = bytearray(self.image)
        for name, offset in self.sites:
            struct.pack_into("<I", image, offset, holes[name])
        return bytes(image)
