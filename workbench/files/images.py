"""Pictures as the input of a model."""

from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, require
from workbench.numerics.arrays import Array, Shape, as_array

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")


def read_image(path: Path, shape: Shape | None, mean: Any, norm: Any, bgr: bool) -> Array:
    from PIL import Image, ImageOps

    require(
        shape is None or (len(shape) >= 3 and shape[:-2] in ((1,), (3,), (1, 1), (1, 3))),
        f"shape={shape} must be (3, h, w) or (1, h, w), with or without a batch of 1.",
    )
    try:
        with Image.open(path) as file:
            require(
                not file.mode.startswith(("I", "F")),
                "it has over 8 bits a channel. Save it as .npy.",
            )
            frames = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)  # a phone's JPEG
            require(frames == 1, f"it has {frames} frames or pages. Save the one that you want.")
            image = ImageOps.exif_transpose(file).convert(
                "L" if shape and shape[-3] == 1 else "RGB"
            )
    except (Image.DecompressionBombError, SyntaxError, ValueError) as error:
        raise WorkbenchError(str(error)) from None
    if shape:
        image = image.resize((shape[-1], shape[-2]), Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image, np.float32))[..., :: -1 if bgr else 1]

    def per_channel(name: str, value: Any, default: float) -> Array:
        values = as_array(name, default if value is None else value).astype(np.float32).ravel()
        require(
            values.size in (1, pixels.shape[-1]),
            f"{name}={value!r} must be a number, or one for each channel.",
        )
        return values

    planes = ((pixels - per_channel("mean", mean, 0)) * per_channel("norm", norm, 1)).transpose(
        2, 0, 1
    )
    return np.ascontiguousarray(planes).reshape(shape or planes.shape)
