"""segmentation_models.pytorch's U-Net, trained for a given time with `fast`'s loader.

    python benchmarks/unet_peer.py SOURCE EVAL... --minutes M [--encoder NAME...] [--lr RATE...]

So it has dgseg's choice of scale, its augmentation, its closed gaps and its losses, and only the network, its
optimiser and the batch's shape differ. Several encoders or rates make a grid, which is for dev sets.
"""

import argparse
import time
from itertools import product
from statistics import mean

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import dgseg
from dgseg.augment.geometry import resize_image
from dgseg.cli import configure_malloc
from dgseg.data.classes import IGNORE_INDEX
from dgseg.data.discovery.loading import open_dataset
from dgseg.evaluation.confusion import ConfusionMatrix
from dgseg.training.batches import iter_batches
from dgseg.training.losses import compute_dice_loss, compute_logit_offsets
from dgseg.training.plan import TrainingPlan
from dgseg.training.samples import TrainingSamples

WARMUP, STRIDE = 0.05, 32
DECODER = (128, 64, 32, 16, 16)
"""Half of the default widths, which allows more steps in the same time."""


def compute_logits(network: nn.Module, images: Tensor, plan: TrainingPlan) -> Tensor:
    """B×classes×H×W, of B×3×H×W images in [0, 1] of any size."""
    normalisation, (height, width) = plan.config.normalisation, images.shape[-2:]
    mean_tensor, std_tensor = (
        images.new_tensor(values).view(3, 1, 1) for values in (normalisation.mean, normalisation.std)
    )
    padded = F.pad((images - mean_tensor) / std_tensor, (0, -width % STRIDE, 0, -height % STRIDE))
    with plan.hardware.autocast():
        return network(padded.contiguous(memory_format=torch.channels_last))[..., :height, :width].float()


def train(plan: TrainingPlan, encoder: str, lr: float, minutes: float) -> tuple[nn.Module, int]:
    """The network and its steps. The decoder has ten times the rate, and both decay with the time spent."""
    recipe = plan.recipe
    torch.manual_seed(recipe.seed)
    network = plan.hardware.move_to_device(
        smp.Unet(
            f"tu-{encoder}", encoder_weights=True, decoder_channels=DECODER, classes=len(plan.data.classes)
        )
    )
    samples = TrainingSamples(plan.data, recipe, 1, plan.config.normalisation, [], recipe.seed)
    frequencies = samples.compute_class_frequencies(len(plan.data.classes))
    offsets = compute_logit_offsets(frequencies, recipe.loss.logit_adjustment).to(plan.hardware.device)
    with torch.no_grad():  # with a zero bias, learning the class priors takes hundreds of steps
        network.segmentation_head[0].bias.copy_(
            compute_logit_offsets(frequencies, 1).flatten() - offsets.cpu().flatten()
        )
    rates = {network.encoder: lr, network.decoder: 10 * lr, network.segmentation_head: 10 * lr}
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in rates], fused=True)
    start_time, steps = time.monotonic(), 0
    for batch in iter_batches(samples, range(10**6), recipe.batch_size, plan.hardware.device, recipe.workers):
        if (progress := (time.monotonic() - start_time) / (60 * minutes)) >= 1:
            break
        for group, rate in zip(optimizer.param_groups, rates.values(), strict=True):
            group["lr"] = rate * min(progress / WARMUP, 1) * (1 - progress)
        logits = compute_logits(network, batch.images, plan).contiguous() + offsets
        optimizer.zero_grad()
        (
            F.cross_entropy(logits, batch.labels, ignore_index=IGNORE_INDEX)
            + compute_dice_loss(logits, batch.labels)
        ).backward()
        optimizer.step()
        steps += 1
    return network.eval(), steps


@torch.no_grad()
def score_network(network: nn.Module, data: str, plan: TrainingPlan) -> float:
    """The mIoU at the labels' size, or with two classes the second one's IoU."""
    dataset = open_dataset(data)
    assert dataset.classes == plan.data.classes, f"{data} must list the source's classes"
    confusion = ConfusionMatrix(len(dataset.classes))
    for image, label in map(dataset.read, dataset.pairs):
        resized = torch.tensor(resize_image(image, plan.config.resize.compute_size(*label.shape)))
        logits = compute_logits(network, resized.to(plan.hardware.device).permute(2, 0, 1)[None] / 255, plan)
        mask = F.interpolate(logits, label.shape, mode="bilinear")[0].argmax(0)
        confusion.add(label, mask.byte().cpu().numpy())
    ious = confusion.compute_iou()
    return mean(iou for iou in ious[len(ious) == 2 :] if iou is not None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("eval", nargs="+")
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--encoder", nargs="+", default=["resnet18.a1_in1k"], help="timm's names")
    parser.add_argument("--lr", nargs="+", type=float, default=[3e-4], help="of the encoder")
    parser.add_argument("--crop", type=int, default=192)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--logit-adjustment", type=float, default=0.0)
    options = parser.parse_args()
    configure_malloc()
    recipe = dgseg.Recipe.named("fast", {"augment.crop": options.crop, "batch_size": options.batch})
    recipe = recipe.changed({"loss.logit_adjustment": options.logit_adjustment, "augment.low_contrast": 0})
    plan = dgseg.Trainer(recipe, options.source, eval=options.eval).plan
    for encoder, lr in product(options.encoder, options.lr):
        network, steps = train(plan, encoder, lr, options.minutes)
        scores = ", ".join(f"{score_network(network, data, plan):.1f} on {data}" for data in options.eval)
        print(f"{encoder} at {lr:g}, {steps} steps: {scores}", flush=True)


if __name__ == "__main__":
    main()
