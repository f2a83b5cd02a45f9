"""The training example's handling of image formats and invalid files."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from examples import data, segment
from examples.unet import AxialUNet

LABELS = np.zeros((8, 12), np.uint8)
LABELS[:3, :7], LABELS[6:] = 1, data.IGNORE_INDEX
GRAY = np.arange(96, dtype=np.uint8).reshape(8, 12) * 2
IMAGE, MASK = Image.fromarray(GRAY), Image.fromarray(LABELS)
ROTATED_EXIF = Image.Exif()
ROTATED_EXIF[ExifTags.Base.Orientation] = 6


def write_dataset(root, image=IMAGE, suffix="png", mask=MASK, mask_suffix="png", **save_options):
    for directory in ("images", "masks"):
        (root / directory).mkdir(parents=True)
    for index in range(2):
        image.save(root / "images" / f"{index}.{suffix}", **save_options)
        mask.save(root / "masks" / f"{index}.{mask_suffix}")
    return root


def convert_array(array, dtype):
    return Image.fromarray(array.astype(dtype))


@pytest.fixture
def run_until_error(tmp_path, monkeypatch):
    """Returns the message with which the program stops. Training fails the test."""
    monkeypatch.setattr(segment, "train", lambda *_: pytest.fail("training started"))

    def run(output_directory=tmp_path / "out"):
        with pytest.raises(SystemExit) as error:
            segment.main(["--data", str(tmp_path), "--out", str(output_directory), "--size", "12"])
        assert not (tmp_path / "out").exists()
        return str(error.value).replace(f"{tmp_path}/", "")

    return run


VARIANTS = {
    "8-bit": {},
    "RGBA": dict(image=IMAGE.convert("RGBA")),
    "16-bit PNG": dict(image=convert_array(GRAY * 257.0, np.uint16)),
    "big-endian TIFF": dict(image=convert_array(GRAY * 257.0, ">u2"), suffix="tif"),
    "float TIFF": dict(image=convert_array(GRAY / 255, np.float32), suffix="TIF"),
    "EXIF in PNG": dict(image=IMAGE.rotate(90, expand=True), exif=ROTATED_EXIF),
    "EXIF in TIFF": dict(image=IMAGE.rotate(90, expand=True), suffix="tif", exif=ROTATED_EXIF),
    ".PNG mask": dict(mask_suffix="PNG"),
    "16-bit mask": dict(mask=convert_array(LABELS, np.uint16)),
    "RGB mask": dict(mask=MASK.convert("RGB")),
    "palette mask": dict(mask=MASK.convert("P")),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gives_the_same_pixels(tmp_path, variant):
    write_dataset(tmp_path, **VARIANTS[variant])
    (tmp_path / "images" / "Thumbs.db").write_bytes(b"thumbnails")

    image, mask = data.read_dataset(tmp_path, 12, False)[0]

    expected_image = np.array(IMAGE.convert("F").resize((12, 12))).clip(0, 255)
    torch.testing.assert_close(image, torch.tensor(expected_image).expand(3, -1, -1))
    assert np.array_equal(mask, MASK.resize((12, 12), Image.Resampling.NEAREST))


def test_12_bit_values_keep_their_precision(tmp_path):
    pixels = np.arange(1000, 1016).reshape(4, 4)
    write_dataset(tmp_path, convert_array(pixels, np.uint16), mask=MASK.crop((0, 0, 4, 4)))
    image, _ = data.read_dataset(tmp_path, 4, False)[0]
    torch.testing.assert_close(image[0], torch.tensor(pixels) / 257)


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(mask=MASK.crop((0, 0, 6, 4))), "masks/1.png is 6x4, but images/1.png is 12x8"),
        (dict(exif=ROTATED_EXIF), "masks/1.png is 12x8, but images/1.png is 8x12 in its EXIF"),
        (dict(mask_suffix="bmp"), "images/0.png requires one mask, masks/0.png, found 0"),
        (dict(mask=Image.new("RGB", (12, 8), "red")), "masks/1.png has colors"),
        (dict(mask=Image.new("I;16", (12, 8), 300)), "masks/1.png must have values from 0 to 255"),
        (dict(mask=Image.new("L", (12, 8), 255)), "are 255 (unlabelled), as in masks/1.png"),
        (dict(mask=convert_array(255 * (LABELS == 1), np.uint8)), "with the values 0 and 1"),
        (dict(image=IMAGE.convert("F"), suffix="tif"), "1.tif must have values from 0 to 1, got 0"),
        (dict(image=Image.new("F", (12, 8), np.nan), suffix="tif"), "got nan"),
        (dict(suffix="tif", save_all=True, append_images=[IMAGE]), "images/1.tif has 2 frames"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_file_is_reported_before_training(tmp_path, run_until_error, options, message):
    write_dataset(tmp_path, **options)
    assert message in run_until_error()


@pytest.mark.parametrize("byte_count", [0, 50])
def test_truncated_file_is_reported(tmp_path, run_until_error, byte_count):
    path = write_dataset(tmp_path) / "images" / "0.png"
    path.write_bytes(path.read_bytes()[:byte_count])
    assert "images/0.png cannot be decoded" in run_until_error()


@pytest.mark.parametrize("name", ["file", "file/child", "directory"])
def test_unusable_output_directory_is_reported_before_training(tmp_path, run_until_error, name):
    write_dataset(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "directory" / "model.pt").mkdir(parents=True)
    assert f"--out {name} is not a writable directory" in run_until_error(tmp_path / name)


def test_unlabelled_batch_has_zero_loss():
    images, masks = torch.rand(2, 3, 16, 16), torch.full((2, 16, 16), data.IGNORE_INDEX)
    dataset = torch.utils.data.TensorDataset(images, masks)
    assert [*segment.train(AxialUNet(2, 4), dataset, 2, 2)] == [0, 0]
