"""Segmentation datasets: read from a directory, or synthesized from scikit-image's photographs."""

from pathlib import Path

import numpy as np
import skimage.data
import skimage.draw
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from .image_files import find_image_mask_pairs, read_image_and_mask

IGNORE_INDEX = 255
_SCENES = "astronaut", "coffee", "chelsea", "rocket"
_TEXTURES = "brick", "grass", "gravel"


def make_synthetic_dataset(image_count: int, size: int, is_validation: bool) -> TensorDataset:
    """Draws ellipses of three tinted textures, which are classes 1 to 3, on photographs.

    Validation images use the bottom quarter of each source image, and training images the rest.
    """
    rng = np.random.default_rng(int(is_validation))
    sources = {name: getattr(skimage.data, name)() for name in (*_SCENES, *_TEXTURES)}

    def sample_crop(name: str) -> np.ndarray:
        top, bottom = np.split(sources[name], [len(sources[name]) * 3 // 4])
        region = bottom if is_validation else top
        crop_size = min(size, len(region))
        row, column = (rng.integers(length - crop_size + 1) for length in region.shape[:2])
        square = Image.fromarray(region[row : row + crop_size, column : column + crop_size])
        return np.array(square.convert("RGB").resize((size, size)))

    images, masks = [], np.zeros((image_count, size, size), np.uint8)
    for mask in masks:
        images.append(sample_crop(rng.choice(_SCENES)))
        for texture_index in rng.integers(len(_TEXTURES), size=3):
            row, column = rng.uniform(0, size, 2)
            row_radius, column_radius = rng.uniform(size / 6, size / 3, 2)
            rotation = rng.uniform(0, np.pi)
            ellipse_pixels = skimage.draw.ellipse(
                row, column, row_radius, column_radius, mask.shape, rotation
            )
            texture = sample_crop(_TEXTURES[texture_index])
            images[-1][ellipse_pixels] = texture[ellipse_pixels] * rng.uniform(0.6, 1, 3)
            mask[ellipse_pixels] = 1 + texture_index
    return _to_tensor_dataset(images, list(masks))


def read_dataset(data_directory: Path, size: int, is_validation: bool) -> TensorDataset:
    """Reads images/NAME.* and masks/NAME.png, whose values are class indices or 255.

    Every fifth image belongs to the validation set.
    """
    pairs = find_image_mask_pairs(data_directory)
    if len(pairs) < 2:
        raise SystemExit(
            f"{data_directory / 'images'} must contain at least 2 images, found {len(pairs)}"
        )
    pairs = [pair for index, pair in enumerate(pairs) if (index % 5 == 0) == is_validation]
    images, masks = [], []
    for image_path, mask_path in pairs:
        image, mask = read_image_and_mask(image_path, mask_path)
        channels = [
            Image.fromarray(channel).resize((size, size)) for channel in image.transpose(2, 0, 1)
        ]
        images.append(np.dstack([np.array(channel) for channel in channels]).clip(0, 255))
        masks.append(np.array(Image.fromarray(mask).resize((size, size), Image.Resampling.NEAREST)))
    if all((mask == IGNORE_INDEX).all() for mask in masks):
        raise SystemExit(
            f"no {'validation' if is_validation else 'training'} mask has a labelled pixel: "
            f"all values are {IGNORE_INDEX} (unlabelled), as in {pairs[0][1]}"
        )
    return _to_tensor_dataset(images, masks)


def _to_tensor_dataset(images: list[np.ndarray], masks: list[np.ndarray]) -> TensorDataset:
    """Returns a dataset of (3, H, W) images from 0 to 255, and uint8 (H, W) masks."""
    return TensorDataset(
        torch.tensor(np.stack(images)).movedim(-1, 1), torch.tensor(np.stack(masks))
    )
