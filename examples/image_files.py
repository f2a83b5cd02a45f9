"""Reads users' images and masks. An invalid file stops the program with its path."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

# The value of white in Pillow's grayscale modes of more than 8 bits, by the mode's first letter.
_WHITE_LEVELS = {"I": 65535, "F": 1}


def find_image_mask_pairs(data_directory: Path) -> list[tuple[Path, Path]]:
    """Pairs images/NAME.* with masks/NAME.png, in any case of the suffix, sorted by name."""
    mask_paths = defaultdict(list)
    for path in sorted((data_directory / "masks").glob("*.png", case_sensitive=False)):
        mask_paths[path.stem].append(path)
    pairs = []
    for path in sorted((data_directory / "images").glob("[!.]*")):
        matches = mask_paths[path.stem]
        if not path.is_file() or not (matches or _has_image_suffix(path)):
            continue  # such as Thumbs.db
        if len(matches) != 1:
            expected_path = data_directory / "masks" / f"{path.stem}.png"
            raise SystemExit(f"{path} requires one mask, {expected_path}, found {len(matches)}")
        pairs.append((path, matches[0]))
    return pairs


def read_image_and_mask(image_path: Path, mask_path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns float32 `(H, W, 3)` from 0 to 255, and uint8 `(H, W)` labels."""
    image, mask = _read_image(image_path), _read_mask(mask_path)
    (height, width), (mask_height, mask_width) = image.shape[:2], mask.shape
    if (height, width) != mask.shape:  # it could be either cropped or rescaled
        raise SystemExit(
            f"{mask_path} is {mask_width}x{mask_height}, but {image_path} is {width}x{height} "
            "in its EXIF orientation; a mask must have the size of its image"
        )
    return image, mask


def _has_image_suffix(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in Image.OPEN


def _decode_file(path: Path) -> Image.Image:
    """Returns the image as a viewer shows it, with its EXIF orientation applied."""
    try:
        with Image.open(path) as image:
            # The further frames of a camera's MPO file are previews and depth maps.
            if (frame_count := getattr(image, "n_frames", 1)) > 1 and image.format != "MPO":
                raise SystemExit(f"{path} has {frame_count} frames; save each as its own file")
            return ImageOps.exif_transpose(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SystemExit(f"{path} cannot be decoded: {error}") from error


def _read_image(path: Path) -> np.ndarray:
    image = _decode_file(path)
    if (white_level := _WHITE_LEVELS.get(image.mode[0])) is None:
        return np.array(image.convert("RGB"), np.float32)
    pixels = np.array(image, np.float64)
    _check_range(path, pixels, white_level)
    return np.dstack([(pixels * 255 / white_level).astype(np.float32)] * 3)


def _read_mask(path: Path) -> np.ndarray:
    """Returns the palette indices or the gray levels as labels."""
    image = _decode_file(path)
    if len(image.getbands()) > 1:
        channels = np.array(image.convert("RGBA"))
        if (channels[..., :3] != channels[..., :1]).any() or (channels[..., 3] != 255).any():
            raise SystemExit(
                f"{path} has colors or transparency (mode {image.mode}); "
                "save the class indices as a grayscale or palette PNG"
            )
        image = image.getchannel(0)
    labels = np.array(image)
    _check_range(path, labels, 255)
    return labels.astype(np.uint8)


def _check_range(path: Path, pixels: np.ndarray, maximum: int) -> None:
    if not 0 <= pixels.min() <= pixels.max() <= maximum:
        raise SystemExit(
            f"{path} must have values from 0 to {maximum}, "
            f"got {pixels.min():g} to {pixels.max():g}; rescale it"
        )
