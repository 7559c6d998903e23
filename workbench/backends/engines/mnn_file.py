"""Writing a .mnn file: as much of MNN's flatbuffers schema as the translations need.

MNN's converter is not used: `MNN.tools` installs a package and sends usage data.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

# Each table's place in the union OpParameter (0 if it is not in it), and its fields in order.
_TABLES = {
    "Net": (0, "bizCode describe extraInfo oplists outputName forwardType sourceType tensorName"),
    "Op": (0, "inputIndexes main_type main name outputIndexes type defaultDimentionFormat"),
    "Axis": (4, "axis"),
    "BinaryOp": (6, "opType"),
    "Blob": (7, "dims dataFormat dataType uint8s int8s int32s int64s float32s"),
    "CastParam": (8, "srcT dstT"),
    "Convolution2D": (9, "common weight bias"),
    "Convolution2DCommon": (
        0,
        "padX padY kernelX kernelY strideX strideY dilateX dilateY padMode group outputCount"
        " inputCount relu relu6 pads outPads",
    ),
    "Eltwise": (14, "type"),
    "Input": (21, "dims dtype dformat"),
    "Interp": (
        22,
        "widthScale heightScale outputWidth outputHeight resizeType alignCorners halfPixelCenters"
        " widthOffset heightOffset cubicCoeffA ctm",
    ),
    "LRN": (23, "regionType localSize alpha beta bias"),
    "MatMul": (25, "T transposeA transposeB"),
    "Permute": (29, "dims"),
    "Pool": (
        31,
        "padX padY isGlobal kernelX kernelY strideX strideY type padType dataType ceilModel pads"
        " countType",
    ),
    "PRelu": (32, "slopeCount slope"),
    "ReductionParam": (50, "operation dim coeff keepDims"),
    "Relu": (51, "slope"),
    "Relu6": (52, "minValue maxValue"),
    "Reshape": (55, "dims dimType"),
    "Scale": (58, "channels scaleData biasData"),
    "Slice": (61, "axis slicePoints sourceType"),
    "StridedSliceParam": (65, "Index T begin end ellipsis newAxis shrinkAxis fromType"),
    "TensorConvertInfo": (66, "source dest"),
    "UnaryOp": (70, "opType"),
    "DepthSpaceParam": (75, "blockSize mode"),
    "Convolution3D": (80, "common weight bias"),
    "Convolution3DCommon": (0, "dilates strides kernels pads padMode inputCount outputCount"),
    "ELU": (81, "alpha"),
    "PadParam": (84, "mode"),
    "LayerNorm": (88, "axis epsilon gamma beta group external useRMSNorm"),
}
OP_TYPES = {
    "BinaryOp": 7, "Cast": 9, "Concat": 10, "Const": 11, "Convolution": 12,
    "ConvolutionDepthwise": 13, "Deconvolution": 17, "DeconvolutionDepthwise": 18, "Eltwise": 22,
    "ELU": 23, "Input": 34, "Interp": 35, "LRN": 37, "MatMul": 39, "Padding": 45, "Permute": 46,
    "Pooling": 47, "PReLU": 49, "Reduction": 68, "ReLU": 69, "ReLU6": 70, "Reshape": 73,
    "Scale": 77, "Slice": 83, "Softmax": 85, "StridedSlice": 91, "Tile": 98, "UnaryOp": 101,
    "DepthToSpace": 109, "Convolution3D": 113, "ConvertTensor": 129, "Select": 257, "Identity": 262,
    "LayerNorm": 603,
}  # fmt: skip
byte = np.uint8  # most enumerations are one


@dataclass(frozen=True)
class Table:
    """A field's Python type gives its type in the file: `byte`, bool, int32 or float32."""

    name: str
    fields: Mapping[str, Any]

    @property
    def union_type(self) -> np.uint8:
        return byte(_TABLES[self.name][0])


def table(name: str, /, **fields: Any) -> Table:
    return Table(name, fields)


def encoded(flatbuffers: Any, net: Table) -> bytes:
    builder = flatbuffers.Builder()
    builder.ForceDefaults(True)

    def offset(value: Any) -> int:
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, Table):
            return written(value)
        if len(value) and isinstance(value[0], str | Table):
            items = [offset(item) for item in value]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
            return builder.EndVector()
        array = np.ravel(value)
        is_float = array.dtype.kind == "f" and array.size
        return builder.CreateNumpyVector(array.astype("<f4" if is_float else "<i4"))

    scalars = {
        byte: builder.PrependUint8Slot,
        bool: builder.PrependBoolSlot,
        int: builder.PrependInt32Slot,
        float: builder.PrependFloat32Slot,
    }

    def written(each: Table) -> int:
        order = _TABLES[each.name][1].split()
        given = {order.index(name): x for name, x in each.fields.items() if x is not None}
        offsets = {slot: offset(x) for slot, x in given.items() if type(x) not in scalars}
        builder.StartObject(len(order))
        for slot, value in given.items():
            if slot in offsets:
                builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
            else:
                scalars[type(value)](slot, value, 0)
        return builder.EndObject()

    builder.Finish(written(net))
    return bytes(builder.Output())
