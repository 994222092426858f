"""The report's details of a scored dataset: its counts, and a few example images."""

from collections.abc import Sequence

from dgseg.augment.geometry import resize_image, resize_label
from dgseg.data.classes import build_class_lut
from dgseg.data.sampling import subsample_evenly
from dgseg.data.stats import DatasetStats
from dgseg.data.unlabelled import UnlabelledSet
from dgseg.evaluation.findings import DatasetDetails, ExampleImage, LowTrustImage
from dgseg.evaluation.scoring import Evaluation
from dgseg.inference.predictor import Predictor
from dgseg.media.images import Pixels, encode_image
from dgseg.progress import Progress

_THUMBNAIL_LONG_SIDE = 720
_ASSESSED_IMAGE_COUNT, _SHOWN_IMAGE_COUNT = 60, 6


def build_dataset_details(
    predictor: Predictor,
    target: DatasetStats,
    evaluation: Evaluation,
    held_out: bool,
    before: Predictor | None,
) -> DatasetDetails:
    """`before` is the model that was adapted, which may have fewer classes."""
    dataset = target.dataset
    pair_indices, accuracy, trust = evaluation.calibration.compute_image_scores()
    class_lut = build_class_lut(predictor.classes, dataset.classes, dataset.predicted_as)
    before_lut = build_class_lut(before.classes if before else (), dataset.classes, dataset.predicted_as)
    order, examples = accuracy.argsort(kind="stable"), []
    for position, rank in sorted(_name_example_ranks(len(order)).items()):
        index = order[position]
        pair = dataset.pairs[pair_indices[index]]
        image, label = dataset.read_decoded(pair)
        examples.append(
            ExampleImage(
                rank=rank,
                name=pair.name,
                accuracy=accuracy[index],
                trust=trust[index],
                picture=_encode_image_thumbnail(image.rgb),
                truth=_encode_mask_thumbnail(label),
                prediction=_encode_mask_thumbnail(class_lut[predictor.predict(image)]),
                before=_encode_mask_thumbnail(before_lut[before.predict(image)]) if before else None,
            )
        )
    return DatasetDetails(
        dataset=dataset.name,
        fingerprint=target.fingerprint,
        held_out=held_out,
        classes=list(dataset.classes),
        confusion=evaluation.confusion.counts.tolist(),
        bins=evaluation.calibration.compute_bins(),
        accuracy=accuracy.round(3).tolist(),
        trust=trust.round(5).tolist(),
        examples=examples,
    )


def find_low_trust_images(
    predictor: Predictor, sets: Sequence[UnlabelledSet], progress: Progress
) -> list[LowTrustImage]:
    """The images with the lowest trust in an even subsample of `sets`."""
    items = subsample_evenly(
        [(image_set, index) for image_set in sets for index in range(len(image_set.files))],
        _ASSESSED_IMAGE_COUNT,
    )
    images = []
    with progress.task("Ranking unlabelled images by trust", len(items)) as advance:
        for (image_set, index), (mask, trust, _) in predictor.stream(
            items, lambda item: item[0].decode(item[1])
        ):
            thumbnail = _encode_image_thumbnail(image_set.read(index))
            images.append(
                LowTrustImage(
                    name=image_set.names[index],
                    trust=trust,
                    picture=thumbnail,
                    prediction=_encode_mask_thumbnail(mask),
                )
            )
            advance("")
    return sorted(images, key=lambda image: image.trust)[:_SHOWN_IMAGE_COUNT]


def _compute_thumbnail_size(pixels: Pixels) -> tuple[int, int]:
    factor = min(1, _THUMBNAIL_LONG_SIDE / max(pixels.shape[:2]))
    return max(1, round(len(pixels) * factor)), max(1, round(pixels.shape[1] * factor))


def _encode_image_thumbnail(image: Pixels) -> bytes:
    return encode_image(resize_image(image, _compute_thumbnail_size(image)), "JPEG", quality=80)


def _encode_mask_thumbnail(mask: Pixels) -> bytes:
    return encode_image(resize_label(mask, _compute_thumbnail_size(mask)), "PNG")


def _name_example_ranks(count: int) -> dict[int, str]:
    """Rank names by position in ascending accuracy. If positions coincide, the last name is used."""
    ranks = {3: "fourth worst", 2: "third worst", 1: "second worst"} if count > 8 else {}
    return ranks | {count // 2: "median", count - 1: "best", 0: "worst"}
