"""Trains an axial U-Net to segment images, and plots its predictions and its attention."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler, TensorDataset
from tqdm import tqdm

from axattn import attention_maps, plot_attention

from .data import IGNORE_INDEX, make_synthetic_dataset, read_dataset
from .unet import AxialUNet

WEIGHTS_FILE, FIGURE_FILE = "model.pt", "predictions.png"


def train(
    model: nn.Module, dataset: TensorDataset, step_count: int, batch_size: int
) -> Iterator[float]:
    """Trains `model`, and yields the loss of each step."""
    device = next(model.train().parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, step_count)
    sampler = RandomSampler(dataset, num_samples=step_count * batch_size)
    for images, masks in DataLoader(dataset, batch_size, sampler=sampler):
        if torch.rand(()) < 0.5:
            images, masks = images.flip(-1), masks.flip(-1)
        labels = masks.to(device).long()
        loss_sum = F.cross_entropy(
            model(images), labels, ignore_index=IGNORE_INDEX, reduction="sum"
        )
        loss = loss_sum / (labels != IGNORE_INDEX).sum().clamp(min=1)  # A batch can be unlabelled.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        yield loss.item()


@torch.no_grad()
def predict(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model.eval()(batch).argmax(1).cpu() for batch in images.split(16)])


def compute_iou(predicted: Tensor, masks: Tensor, class_count: int) -> Tensor:
    """Returns the IoU of each class, or NaN for a class in neither `predicted` nor `masks`."""
    pair_indices = (masks.long() * class_count + predicted)[masks != IGNORE_INDEX]
    confusion = pair_indices.bincount(minlength=class_count**2).view(class_count, class_count)
    return confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())


def plot_predictions(model: nn.Module, images: Tensor, masks: Tensor, class_count: int) -> Figure:
    figure = Figure((8, 13), layout="constrained")
    prediction_figure, attention_figure = figure.subfigures(
        2, 1, squeeze=False, height_ratios=(1, 2.1)
    ).flat
    colors = images.movedim(1, -1) / 255
    rows = {"Image": colors, "Label": masks, "Predicted": predict(model, images)}
    grid = prediction_figure.subplots(
        3, len(images), squeeze=False, subplot_kw={"xticks": [], "yticks": []}
    )
    for row, (title, row_images) in zip(grid, rows.items(), strict=True):
        row[0].set_ylabel(title)
        for axes, image in zip(row, row_images, strict=True):
            axes.imshow(image.numpy(), vmin=0, vmax=class_count - 1, interpolation="nearest")
    pixel = images.shape[2] // 2, images.shape[3] // 2
    plot_attention(
        images[0], attention_maps(model, images[:1].float(), pixel), pixel, attention_figure
    )
    return figure


def prepare_output_directory(output_directory: Path) -> None:
    """Creates the directory and checks that the results can be written. Existing files are kept."""
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output_directory).close()
        for path in (output_directory / WEIGHTS_FILE, output_directory / FIGURE_FILE):
            if path.exists():
                path.open("ab").close()
    except OSError as error:
        raise SystemExit(
            f"--out {output_directory} is not a writable directory: {error}"
        ) from error


def main(argv: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser("python -m examples.segment", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a directory with images/ and masks/; default: synthetic data")
    add("--size", type=int, default=96, help="the height and width to resize images to")
    add("--steps", type=int, default=1000, help="the number of training steps")
    add("--batch", type=int, default=8, help="the batch size")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, default=Path("build/segment"), help="the output directory")
    options = parser.parse_args(argv)
    for name in ("size", "steps", "batch"):
        if (value := getattr(options, name)) < 1:
            parser.error(f"--{name} must be at least 1, got {value}")

    torch.manual_seed(0)
    training_set, validation_set = (
        read_dataset(options.data, options.size, is_validation)
        if options.data
        else make_synthetic_dataset(100 if is_validation else 1000, options.size, is_validation)
        for is_validation in (False, True)
    )
    labels = torch.cat([dataset.tensors[1].unique() for dataset in (training_set, validation_set)])
    class_count = int(labels[labels != IGNORE_INDEX].max()) + 1
    if class_count < 2:
        raise SystemExit(
            f"the masks in {options.data} must have two classes or more, got only class 0; "
            f"{IGNORE_INDEX} marks unlabelled pixels, so save a binary mask with the values 0 and 1"
        )
    prepare_output_directory(options.out)
    model = AxialUNet(class_count).to(options.device)
    progress = tqdm(train(model, training_set, options.steps, options.batch), total=options.steps)
    for loss in progress:
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)

    images, masks = validation_set.tensors
    class_ious = compute_iou(predict(model, images), masks, class_count)
    torch.save(model.state_dict(), options.out / WEIGHTS_FILE)
    plot_predictions(model, images[:6], masks[:6], class_count).savefig(
        options.out / FIGURE_FILE, dpi=90
    )
    print(
        f"Held-out IoU {class_ious.nanmean():.3f}; by class", *(f"{iou:.3f}" for iou in class_ious)
    )
    print(f"Wrote {FIGURE_FILE} and {WEIGHTS_FILE} to {options.out}")
    return float(class_ious.nanmean())


if __name__ == "__main__":
    main()
