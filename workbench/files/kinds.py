"""What kind of file a path holds, so that only raw bytes are read as raw."""

import re
from pathlib import Path

from workbench.errors import WorkbenchError, require
from workbench.files.archives import ARCHIVES
from workbench.files.images import IMAGES
from workbench.files.paths import start_of
from workbench.files.text_dump import TEXT

SHAPED = (".npy", *ARCHIVES)  # these hold their tensors' types and shapes
RAW = ("", ".bin", ".raw", ".dat", ".data", ".dump", ".blob", ".out", ".f32", ".fp32", ".float32")

# As they start under another name, such as pytorch_model.bin.
_STARTS = {
    ".npy": rb"\x93NUMPY",
    ".npz": rb"PK\x03\x04.{26}[ -\xff]+\.npy",
    ".pt": rb"PK\x03\x04.{26}[ -\xff]*/data\.pkl|\x80\x02\x8a\x0al\xfc\x9c",
    ".safetensors": rb'.{4}\0{4}\{"',
}
# What it is, its suffixes, and how it starts.
_OTHERS = (
    ("compressed, or an archive: unpack it", ".gz .bz2 .xz .zst .lz4 .zip .7z .rar .tar .tgz",
     rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|PK\x03\x04|7z\xbc\xaf|Rar!|.{257}ustar"),
    ("a pickle, which could run code", ".pkl .pickle .joblib",
     rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02\x03].{0,20}numpy"),
    (f"a picture: name or save it as one of {', '.join(IMAGES)}",
     " ".join((*IMAGES, ".gif .heic .avif .exr .svg .ico .pbm .pfm")),
     rb"GIF8[79]a|\x89PNG|\xff\xd8\xff[\xe0\xe1\xdb\xee]|II\*\0|MM\0\*|P[56]\s+\d+\s+\d+\s"),
    ("sound or video", ".wav .mp3 .flac .ogg .mp4 .avi .mov .webm", rb"RIFF|fLaC|OggS|.{4}ftyp"),
    # Not .mat, which is also the natural name for the dump of an ncnn Mat.
    ("an HDF5 or MATLAB file", ".h5 .hdf5 .nc", rb"\x89HDF|MATLAB \d"),
    ("a document or a table in another format",
     ".json .jsonl .yaml .yml .xml .html .md .pdf .xls .xlsx .ods .parquet .feather .arrow .db",
     rb"%PDF|PAR1|ARROW1|SQLite|\xd0\xcf\x11\xe0"),
    ("a model or a protobuf", ".onnx .ort .pb .param .tflite .mnn .gguf .caffemodel",
     rb"GGUF|.{4}(TFL3|ORTM)|7767517\s|\x47\x6b\x30\x01"),
    ("a saved result, which wb.load opens", ".wb", None),
)  # fmt: skip
_TEXT = re.compile(rb"(\xef\xbb\xbf)?[ -~\s]{16,}|(\xff\xfe)([ -~\s]\0){4,}")
_NUMBERS = re.compile(rb"(?=.*\d[\s,;])[-+0-9.eE,;\[\]\s]{6,}", re.DOTALL)


def kind_of(path: Path) -> str:
    """Its suffix, unless it starts as one of the files that hold their shapes."""
    suffix = path.suffix.lower()
    if suffix in (*SHAPED, *TEXT, *IMAGES):
        return suffix
    start = start_of(path)
    return next((kind for kind, form in _STARTS.items() if re.match(form, start, re.S)), suffix)


def check_raw(path: Path, is_described: bool, fits: bool, itemsize: int) -> None:
    """A shape or a type says that the user means raw bytes. Raw bytes that fit may start anyhow."""
    start, suffix = start_of(path), path.suffix.lower()
    read = f"A tensor is read from {', '.join((*SHAPED, *TEXT))} or raw bytes."
    for what, suffixes, _ in _OTHERS:
        if suffix in suffixes.split():
            raise WorkbenchError(f"a {suffix} file is {what}. {read}")
    for what, _, form in _OTHERS:
        require(fits or not (form and re.match(form, start, re.S)), f"it is {what}. {read}")
    # Numbers printed in 2, 4 or 8 characters each fit a shape too.
    is_text = _NUMBERS.fullmatch(start) or _TEXT.fullmatch(start)
    require(
        not is_text or (fits and (itemsize == 1 or not _NUMBERS.fullmatch(start))),
        f"it looks like text. Give it one of the suffixes {', '.join(TEXT)}.",
    )
    require(
        is_described or suffix in RAW,
        f"the suffix {suffix} is not known. {read} If it holds raw bytes, give its shape or dtype.",
    )
