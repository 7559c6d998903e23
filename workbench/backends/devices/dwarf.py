"""What a C function takes, from a library's debug information. Typedefs and macros are gone by then."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from workbench.backends.devices.parameters import Parameter
from workbench.errors import Crashed, Unsupported

_KINDS = {2: "u", 4: "f", 5: "i", 6: "i", 7: "u", 8: "u"}  # by DW_AT_encoding
_POINTERS = ("DW_TAG_pointer_type", "DW_TAG_reference_type")
_ALIASES = tuple(f"DW_TAG_{x}" for x in ("typedef", "const_type", "volatile_type", "restrict_type"))


def of_pointer(library: Path, variable: str, name: str) -> list[Parameter] | None:
    """Those of the function that a variable points to."""
    with _entries(library, None) as entries:
        for each in entries:
            if each.tag == "DW_TAG_variable" and _name(each) == variable:
                function = _plain(_type(_plain(_type(each))))
                if function is None or function.tag != "DW_TAG_subroutine_type":
                    raise Crashed(f"name={name!r} is not a function.")
                return _parameters(function, name)
    return None


def of_function(library: Path, name: str, machine: str | None) -> list[Parameter] | None:
    with _entries(library, machine) as entries:
        for each in entries:
            is_defined = "DW_AT_declaration" not in each.attributes
            if each.tag == "DW_TAG_subprogram" and is_defined and _name(each) == name:
                return _parameters(each, name)
    return None


@contextmanager
def _entries(library: Path, machine: str | None) -> Iterator[Iterator[Any]]:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    with library.open("rb") as file:
        try:
            elf: Any = ELFFile(file)
        except ELFError:
            raise Crashed(f"{library} is not a shared library.") from None
        if machine and elf.get_machine_arch() != machine:
            raise Unsupported(
                f"{library.name} was built for {elf.get_machine_arch()}, not {machine}"
            )
        units = elf.get_dwarf_info().iter_CUs() if elf.has_dwarf_info(strict=True) else ()
        yield (each for unit in units for each in unit.get_top_DIE().iter_children())


def _parameters(function: Any, name: str) -> list[Parameter]:
    own = (each for each in function.iter_children() if each.tag == "DW_TAG_formal_parameter")
    return [_parameter(_type(each), f"argument {i} of {name}") for i, each in enumerate(own)]


def _parameter(declared: Any, what: str) -> Parameter:
    text, plain = f"{what} is {_spelled(declared)}", _plain(declared)
    if plain.tag in _POINTERS:
        element, lanes = _plain(_type(plain)), 1
        while element is not None and element.tag == "DW_TAG_array_type":  # a vector, or a row
            element, lanes = _plain(_type(element)), 2
        return Parameter(text, "pointer", _dtype(element), lanes)
    if (dtype := _dtype(plain)) is None:
        raise Parameter(text, "value").refusal(
            "only numbers and pointers can be passed. Call it from a function that takes those"
        )
    return Parameter(text, "value", dtype)


def _dtype(plain: Any) -> np.dtype[Any] | None:
    if plain is None or plain.tag not in ("DW_TAG_base_type", "DW_TAG_enumeration_type"):
        return None
    if "bf16" in _name(plain):
        return np.dtype("bfloat16")
    size, encoding = (plain.attributes.get(f"DW_AT_{x}") for x in ("byte_size", "encoding"))
    kind = _KINDS.get(encoding.value) if encoding else "i"
    return np.dtype(f"{kind}{size.value}") if kind and size.value <= 8 else None


def _type(entry: Any) -> Any:
    """None for void."""
    has_one = entry is not None and "DW_AT_type" in entry.attributes
    return entry.get_DIE_from_attribute("DW_AT_type") if has_one else None


def _plain(entry: Any) -> Any:
    while entry is not None and entry.tag in _ALIASES:
        entry = _type(entry)
    return entry


def _name(entry: Any) -> str:
    name = entry.attributes.get("DW_AT_name")
    return name.value.decode(errors="replace") if name else ""


def _spelled(entry: Any) -> str:
    if entry is None:
        return "void"
    return _name(entry) or _spelled(_type(entry)) + "*" * (entry.tag in _POINTERS)
