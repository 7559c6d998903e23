"""The record `k`, from which a user describes a kernel's launches and arguments in any language."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from workbench.backends.base import Job, Ran, Result
from workbench.backends.builtin.run import Run, dimensions
from workbench.backends.devices.parameters import Local
from workbench.errors import Crashed, Unsupported, require, whole_number
from workbench.numerics.arrays import Array
from workbench.tensors.buffer import Buffer
from workbench.tensors.layout import Layout
from workbench.tensors.strides import contiguous_strides
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.narrowing import quantized_output
from workbench.testcases.placement import weight_formats

_TEXEL = 4  # lanes


class Tensor:
    """A buffer and its layout. In `args`, it stands for the buffer."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, layout = buffer, buffer.layout
        self.shape, self.dtype, self.strides = layout.shape, layout.dtype, layout.strides
        self.c, self.d, self.h, self.w, self.size, self.cstep, self.pack, self.blocks = dimensions(
            layout
        )
        self.numel = math.prod(self.shape)
        self.more: list[Buffer] = []  # the other parts of a format that has several
        self.byte_strides = tuple(step * buffer.data.itemsize for step in self.stride())

    def __repr__(self) -> str:
        return f"<{self.buffer.name}>"

    def stride(self, axis: int | None = None) -> Any:
        """In elements, outermost first. A step along a packed axis is one block."""
        steps = (self.cstep, *contiguous_strides(self.shape[1:]))
        strides = self.strides or tuple(step * self.pack for step in steps)
        return strides if axis is None else strides[axis]


@dataclass(frozen=True)
class Step:
    """One launch of a user's kernel. What it leaves unsaid is the kernel's own setting."""

    name: str | None
    arguments: list[Any]
    settings: Mapping[str, Any]


class Call:
    """The record that `args`, `weights`, the sizes and the compiler's flags are functions of."""

    def __init__(self, run: Run, weights: Callable[["Call"], Any] | None) -> None:
        job, self._run = run.job, run
        self.params, self.options = job.case.params, job.options
        self.sizes = job.case.sizes if isinstance(job.case, FunctionCase) else {}
        tensors = {buffer: Tensor(buffer) for buffer in (*run.inputs, *run.outputs)}
        self.inputs = [tensors[buffer] for buffer in run.inputs]
        self.outputs = [tensors[buffer] for buffer in run.outputs]
        for tensor, parts in zip(self.inputs, coded_inputs(run), strict=False):
            if parts:
                name = tensor.buffer.name
                tensor.byte_strides = np.ascontiguousarray(parts[0]).strides
                tensor.buffer, *tensor.more = (
                    run.constant(name, x.ravel(), dtype=x.dtype.name) for x in parts
                )
        self._images: dict[Tensor, Buffer] = {}
        formats = weight_formats(job.case, job.placement)
        self.weights = {
            name: array.astype(formats[name]) for name, array in job.case.weights.items()
        }
        self.changed: dict[str, Array] = {}
        if weights is not None:
            given = weights(self)
            if not (isinstance(given, Mapping) or self.weights):
                raise Crashed(
                    "weights= must give a mapping from names to arrays: this case has no weights."
                )
            self.changed = (
                dict(given) if isinstance(given, Mapping) else {next(iter(self.weights)): given}
            )
            self.weights |= self.changed

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    @property
    def y(self) -> Tensor:
        return self.outputs[0]

    def scratch(self, like: int | Tensor, dtype: str | None = None) -> Tensor:
        """So many elements, of float32 by default; or a tensor with the layout of another."""
        if isinstance(like, Tensor):
            layout = replace(like.buffer.layout, dtype=dtype or like.dtype)
        else:
            layout = Layout((whole_number("count", like, 1),), dtype or "float32")
        return Tensor(self._run.allocate("scratch memory", "scratch", layout))

    def zeroed(self, tensor: Tensor) -> Tensor:
        """For a kernel that adds to an output, or to scratch memory, which its host has cleared."""
        if not (isinstance(tensor, Tensor) and tensor.buffer.role in ("output", "scratch")):
            raise Crashed(f"k.zeroed takes an output or k.scratch(...), not {tensor!r:.60}.")
        tensor.buffer.data[...] = 0
        return tensor

    def as_bytes(self, output: Tensor) -> list[Tensor]:
        """For a quantiser: buffers for the parts of the reference's format, in the output's place."""
        run, place = self._run, self._run.outputs.index(output.buffer)
        if not (format := quantized_output(run.case, self.outputs.index(output))):
            raise Crashed(
                "k.as_bytes needs a reference that ends in wb.round_to, to a scaled format."
            )
        run.outputs[place : place + 1] = buffers = [
            run.allocate(output.buffer.name, "output", Layout((each.size,), each.dtype.name))
            for each in format.encode(np.zeros(output.shape, np.float32))
        ]
        return list(map(Tensor, buffers))

    def local(self, nbytes: int) -> Local:
        return Local(whole_number("nbytes", nbytes, 1))

    def offset(self, tensor: Tensor | Array, nbytes: int) -> tuple[Tensor, int]:
        """The tensor, moved `nbytes` into a buffer that starts with poison; and that number."""
        tensor, run = self._tensor(tensor), self._run
        old, lead = tensor.buffer, whole_number("nbytes", nbytes, 0)
        if lead % old.data.itemsize or old.start - old.origin not in (0, lead):
            raise Crashed(f"{old.name} can have one offset, and of whole elements: not {nbytes}.")
        values = None if old.role in ("output", "scratch") else old.read()
        new = Buffer(old.name, old.role, old.layout, run.job.fill, run.fenced, values, lead)
        if values is None:  # it may have been zeroed
            new.data[...] = old.data
        for buffers in (run.buffers, run.inputs, run.outputs):
            buffers[:] = [new if each is old else each for each in buffers]
        tensor.buffer = new
        return tensor, lead

    def image(self, tensor: Tensor | Array) -> Buffer:
        """Blocks of 4 channels side by side, as MNN has them. An array is (height, width, 4)."""
        if not isinstance(tensor, Tensor):
            if np.ndim(tensor) != 3 or np.shape(tensor)[2] != _TEXEL:
                raise Crashed(
                    f"k.image takes a tensor, or an array (height, width, 4), not {np.shape(tensor)}."
                )
            image = self.uploaded(np.asarray(tensor))
            image.texels = np.shape(tensor)[1], len(tensor)
            return image
        if tensor.pack != _TEXEL:
            self.skip(
                f"an image needs pack=4, pad_channels=True, and {tensor.buffer.name} has pack {tensor.pack}"
            )
        if tensor not in self._images:
            texels = _texels(tensor)
            layout = Layout((texels.size,), tensor.dtype)
            image = self._run.allocate(f"the image of {tensor.buffer.name}", "scratch", layout)
            image.data[...] = texels.ravel()
            image.texels, self._images[tensor] = (tensor.blocks * tensor.w, len(texels)), image
        return self._images[tensor]

    def launch(self, name: str | None, args: Any, **settings: Any) -> Step:
        if not isinstance(args, Iterable) or isinstance(args, np.ndarray):
            raise Crashed(f"args must give a list, such as [k.x, k.y], not {type(args).__name__}.")
        return Step(name, list(args), settings)

    def skip(self, reason: str) -> NoReturn:
        raise Unsupported(reason)

    def evaluated(self, setting: Any) -> Any:
        return setting(self) if callable(setting) else setting

    def uploaded(self, array: Array) -> Buffer:
        """An array goes as it is. float64, which numpy makes by default, goes in the weights' format."""
        name = next(
            (name for name, each in self.weights.items() if each is array), "an array argument"
        )
        flat = array.ravel().view(np.uint8) if array.dtype.names else array.ravel()
        dtype = self._run.job.placement.weights if flat.dtype == np.float64 else flat.dtype.name
        return self._run.constant(name, flat, dtype=dtype)

    def steps(self, args: Callable[["Call"], Any]) -> list[Step]:
        """What `args` describes, with a Buffer for each tensor and array."""
        run, given = self._run, self.launch(None, args(self))
        several = [each for each in given.arguments if isinstance(each, Step)]
        if 0 < len(several) < len(given.arguments):
            raise Crashed("args must give one launch's arguments, or only k.launch(...)s.")
        steps = [
            replace(step, arguments=[x for each in step.arguments for x in self._passed(each)])
            for step in several or [given]
        ]
        passed = [each for step in steps for each in step.arguments if isinstance(each, Buffer)]
        if run.y not in passed and self.y not in self._images:
            if not run.inputs or run.x.layout != run.y.layout:
                raise Crashed(
                    "args does not pass the output (k.y), and this case cannot run in place."
                )
            run.x.role, run.outputs[0] = "in place", run.x
        return steps

    def result(self, ran: Ran, seconds: float) -> Result:
        for tensor, image in self._images.items():
            _texels(tensor)[...] = image.data.reshape(_texels(tensor).shape)
        return self._run.result(ran, seconds)

    def _tensor(self, given: Tensor | Array) -> Tensor:
        return given if isinstance(given, Tensor) else Tensor(self.uploaded(np.asarray(given)))

    def _passed(self, value: Any) -> list[Any]:
        if not (isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.ndim)):
            return [value]
        tensor = self._tensor(value)
        return [tensor.buffer, *tensor.more]


def _texels(tensor: Tensor) -> Array:
    """A (row, block, column, lane) view of its buffer."""
    packs = tensor.buffer.layout.lanes(tensor.buffer.data)
    return packs.reshape(tensor.blocks, _TEXEL, -1, tensor.w).transpose(2, 0, 3, 1)


def coded_inputs(run: Run) -> list[tuple[Array, ...]]:
    """For each input of a scaled format or a small float, the bytes of its parts."""
    specs = run.case.specs if isinstance(run.case, FunctionCase) else ()
    return [spec.lent(x) for spec, x in zip(specs, run.case.inputs, strict=False)]


def own_call(job: Job, weights: Any, fenced: bool = True, views: bool = False) -> tuple[Run, Call]:
    """For a kernel from another engine."""
    case = job.case
    if not isinstance(case, FunctionCase):
        run = Run(job, in_place=False, fenced=fenced)
        return run, Call(run, weights)
    run = Run(_plain(job, case, views), in_place=False, fenced=fenced)
    for place, index in enumerate(case.updates, len(run.outputs) - len(case.updates)):
        run.buffers.remove(run.outputs[place])
        run.outputs[place], run.inputs[index].role = run.inputs[index], "in place"
    return run, Call(run, weights)


def _plain(job: Job, case: FunctionCase, views: bool) -> Job:
    """A function's tensors are as numpy has them: of their own types, and at pack 1 without gaps."""

    def plain(layout: Layout, dtype: str) -> Layout:
        strides = layout.strides if views else None
        return replace(
            layout, dtype=dtype, strides=strides, has_gaps=layout.has_gaps and layout.pack > 1
        )

    placement = job.placement
    inputs = tuple(map(plain, placement.inputs, (spec.plain for spec in case.specs)))
    is_double = {spec.dtype for spec in case.specs if spec.varies} == {"float64"}
    outputs = tuple(
        plain(layout, "float64" if is_double and cast in (None, "float64") else layout.dtype)
        for layout, cast in zip(placement.outputs, case.casts, strict=True)
    )
    return replace(job, placement=replace(placement, inputs=inputs, outputs=outputs))


def check_functions(**settings: Any) -> None:
    for name, value in settings.items():
        require(
            value is None or callable(value),
            f"{name}={value!r} must be a function of the call's record.",
        )
