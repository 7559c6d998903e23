"""An aarch64 processor under qemu-user. A small program there holds the buffers and makes the calls."""

import os
import platform
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

from workbench.backends.devices.c_compiler import ENTRY, Compiler, run
from workbench.backends.devices.device import Device, Kernel, Memory, Source
from workbench.backends.devices.processor import as_word, on_disk, processor
from workbench.backends.process.worker import death
from workbench.errors import Crashed, Unsupported
from workbench.tensors.buffer import Buffer

_HOW_TO_GET = "On Debian or Ubuntu: `apt install g++-aarch64-linux-gnu qemu-user`."
_COMPILER = Compiler(
    "aarch64-linux-gnu-gcc",
    "aarch64-linux-gnu-g++",
    "-march=armv8.2-a+fp16+dotprod",
    "AArch64",
    _HOW_TO_GET,
)
_ALLOCATE, _READ, _FREE, _LOAD, _CALL = range(5)  # as in aarch64_runner.c
_REGISTERS, _STACK = 8, 48  # words


@cache
def aarch64() -> Device:
    if platform.machine() == "aarch64":
        return processor()
    qemu = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
    if qemu is None:
        raise Unsupported(f"qemu-aarch64 is not installed. {_HOW_TO_GET}")
    return Emulator(qemu)


class Emulator(Device):
    is_fenced = True

    def __init__(self, qemu: str) -> None:
        super().__init__()
        self.name, self._qemu = f"aarch64 under qemu, {_COMPILER.version()}", qemu
        self._process: subprocess.Popen[bytes] | None = None
        self._addresses: dict[Kernel, int] = {}  # in the present process

    def allocate(self, buffer: Buffer, cleanup: ExitStack) -> Memory:
        if self._process is None:
            self._start()
        address = self._ask(_ALLOCATE, 0, buffer.whole.nbytes, buffer.whole.data)
        if not address:
            self._stop()
            raise MemoryError(f"qemu has no room for {buffer.name}")
        cleanup.callback(self._free, address, buffer.whole.nbytes)
        return Memory(address + buffer.origin, address)

    def read(self, buffer: Buffer, memory: Memory) -> None:
        self._ask(_READ, memory.whole, buffer.whole.nbytes, into=buffer.whole.data)

    def build(self, source: Source) -> Kernel:
        return _COMPILER.built(source)

    def launch(self, kernel: Kernel, values: Sequence[Any], sizes: Mapping[str, Any]) -> float:
        # The calling convention: 8 registers for integers, 8 for floats, and the rest on the stack.
        registers: dict[bool, list[bytes]] = {False: [], True: []}
        stack: list[bytes] = []
        for is_float, word in map(as_word, values):
            (registers[is_float] if len(registers[is_float]) < _REGISTERS else stack).append(word)
        if len(stack) > _STACK:
            raise Unsupported(f"{len(values)} arguments are more than can be passed under qemu")
        rooms = ((registers[False], _REGISTERS), (registers[True], _REGISTERS), (stack, _STACK))
        words = b"".join(b"".join(each).ljust(8 * room, b"\0") for each, room in rooms)
        return self._ask(_CALL, self._address(kernel), len(words), words) * 1e-9

    def _address(self, kernel: Kernel) -> int:
        if kernel not in self._addresses:
            is_ours = kernel.handle.content is not None
            with on_disk(kernel.handle) as path:
                names = b"%s\0%s\0" % (
                    os.fsencode(path),
                    (ENTRY if is_ours else kernel.name).encode(),
                )
                address = self._ask(_LOAD, is_ours, len(names), names)
            if not address:
                raise Crashed("The kernel could not be loaded.")
            self._addresses[kernel] = address
        return self._addresses[kernel]

    def _free(self, address: int, length: int) -> None:
        if self._process is not None:
            self._ask(_FREE, address, length)

    def _ask(
        self, command: int, address: int, length: int, data: Any = b"", into: Any = None
    ) -> int:
        assert self._process is not None
        try:
            with suppress(BrokenPipeError):
                self._requests.write(struct.pack("3Q", command, address, length))
                self._requests.write(data)
                self._requests.flush()
            if into is not None:
                self._answers.readinto(into)
            if len(answer := self._answers.read(8)) < 8:
                raise death(self._process.wait(), False, 0, "")
        except BaseException:  # its answer must not go to the next caller
            self._stop()
            raise
        return int.from_bytes(answer, "little")

    def _start(self) -> None:
        program, root = _runner()
        (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
        self._requests, self._answers = os.fdopen(our_out, "wb"), os.fdopen(our_in, "rb")
        with tempfile.TemporaryDirectory(prefix="workbench-") as folder:
            path = Path(folder, "runner")
            path.write_bytes(program)
            path.chmod(0o700)
            command = [
                self._qemu,
                "-cpu",
                "max,pauth-impdef=on",
                "-L",
                root,
                str(path),
                str(their_in),
                str(their_out),
            ]
            self._process = subprocess.Popen(command, pass_fds=(their_in, their_out))
            os.close(their_in)
            os.close(their_out)
            if not self._answers.read(8):
                self._stop()
                raise Unsupported(f"{self._qemu} cannot run even a small program. {_HOW_TO_GET}")

    def _stop(self) -> None:
        if process := self._process:
            self._process, self._addresses = None, {}
            process.kill()
            process.wait()
            for pipe in (self._requests, self._answers):
                with suppress(OSError):
                    pipe.close()


@cache
def _runner() -> tuple[bytes, str]:
    """The program, and the folder that has its loader and libraries."""
    command = _COMPILER.command("c")
    with (
        as_file(files(__package__) / "aarch64_runner.c") as source,
        tempfile.TemporaryDirectory(prefix="workbench-") as folder,
    ):
        done = run([*command, "-O1", str(source), "-o", f"{folder}/runner", "-ldl"])
        if done.returncode:
            raise Unsupported(
                f"the cross-compiler does not work. {_HOW_TO_GET} {done.stderr[-500:]}"
            )
        loader = run([*command, "-print-file-name=ld-linux-aarch64.so.1"]).stdout.strip()
        return Path(folder, "runner").read_bytes(), str(Path(loader).parent.resolve().parent)
