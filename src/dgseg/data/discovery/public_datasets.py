"""The specifications of the public datasets, which are read in their download layout."""

from collections.abc import Sequence
from dataclasses import replace

from dgseg.data.dataset import FilePair
from dgseg.data.discovery.layout import DatasetLayout, DatasetSpec, SampleEntry
from dgseg.data.discovery.splits import sample_names
from dgseg.data.formats import street_labels as labels
from dgseg.data.formats.polygons import IddReader
from dgseg.messages import Message, format_command

_TRAIN_AND_VAL = {"train": "train", "val": "val"}
_TRAIN_ID_READER = labels.build_train_id_reader("train ids")
_CONVERTED_READER = labels.build_train_id_reader("train ids, converted by another tool")
_NO_TEST_LABELS_HINT = Message(
    "The labels of its test split are not public; use ", format_command("predict"), " on the images."
)
_CUSTOM_DATA_HINT = "If this is a custom dataset, add a classes.txt or a dataset.toml."
_SPLIT_LISTS_LOCATION = "github.com/shachoi/RobustNet, directory split_data"


def _add_converted_layouts(
    *layouts: DatasetLayout, label_suffix: str = "_labelTrainIds"
) -> list[DatasetLayout]:
    """Follow every layout with a fallback for the masks that mmsegmentation's conversion tools write."""
    return [
        variant
        for layout in layouts
        for variant in (layout, replace(layout, reader=_CONVERTED_READER, label_suffix=label_suffix))
    ]


def _sample_dev_split(entries: list[SampleEntry]) -> list[SampleEntry]:
    names = sample_names((entry.name for entry in entries), 500)
    return [entry for entry in entries if entry.name in names]


def _detect_idd_edition(pairs: Sequence[FilePair]) -> str:
    parts = {"Part I" if pair.image_path.suffix.lower() == ".png" else "Part II" for pair in pairs}
    return " and ".join(sorted(parts))


_CITYSCAPES = DatasetSpec(
    "cityscapes",
    "Cityscapes",
    _add_converted_layouts(
        DatasetLayout(
            "leftImg8bit/{split}",
            "gtFine/{split}",
            labels.CITYSCAPES_READER,
            "_leftImg8bit",
            "_gtFine_labelIds",
            name_pattern=r".+_\d+_\d+",
        ),
        label_suffix="_gtFine_labelTrainIds",
    ),
    _TRAIN_AND_VAL,
    sampled_splits={"dev": _sample_dev_split},
    split_hint=_NO_TEST_LABELS_HINT,
    wrapper_directories=("leftImg8bit_trainvaltest", "gtFine_trainvaltest"),
    unique_stems=True,
    download_hint="Unpack leftImg8bit_trainvaltest.zip and gtFine_trainvaltest.zip into one directory.",
)

_GTA5 = DatasetSpec(
    "gta5",
    "GTA5",
    _add_converted_layouts(
        DatasetLayout("images/{split}", "labels/{split}", labels.CITYSCAPES_READER, name_pattern=r"\d{5}"),
        DatasetLayout("images", "labels", labels.CITYSCAPES_READER, name_pattern=r"\d{5}"),
        DatasetLayout(
            "{any}_images/images", "{any}_labels/labels", labels.CITYSCAPES_READER, name_pattern=r"\d{5}"
        ),
    ),
    _TRAIN_AND_VAL | {"valid": "val", "test": "test"},
    needs_split=True,
    split_files=dict.fromkeys(("train", "val", "test"), ("split.mat",)),
    split_hint="For the official splits, put split.mat from GTA5's read_mapping.zip into its root. "
    f"RobustNet's lists are at {_SPLIT_LISTS_LOCATION}. {_CUSTOM_DATA_HINT}",
    wrapper_directories=("read_mapping",),
    unique_stems=True,
    bad_frames=dict.fromkeys(map(str, range(20801, 20861)), "its label has another size")
    | dict.fromkeys(("15188", "17705"), "its image is reported to be blank"),
    download_hint="Unpack all ten NN_images.zip and NN_labels.zip into one directory.",
)

_SYNTHIA = DatasetSpec(
    "synthia",
    "SYNTHIA",
    _add_converted_layouts(
        DatasetLayout("RGB/{split}", "GT/LABELS/{split}", labels.SYNTHIA_READER),
        DatasetLayout("RGB", "GT/LABELS", labels.SYNTHIA_READER),
    ),
    _TRAIN_AND_VAL,
    needs_split=True,
    split_hint=f"It has no official split; the papers use RobustNet's lists, at {_SPLIT_LISTS_LOCATION}.",
    wrapper_directories=("RAND_CITYSCAPES",),
    unique_stems=True,
    download_hint="The package is SYNTHIA-RAND-CITYSCAPES; the other SYNTHIA packages have other labels.",
)

_BDD100K = DatasetSpec(
    "bdd100k",
    "BDD100K",
    [
        DatasetLayout("images/10k/{split}", "labels/sem_seg/masks/{split}", _TRAIN_ID_READER),
        DatasetLayout("10k/{split}", "labels/{split}", _TRAIN_ID_READER, "", "_train_id"),
        DatasetLayout("images/{split}", "labels/{split}", _TRAIN_ID_READER, "", "_train_id"),
    ],
    _TRAIN_AND_VAL,
    split_hint=_NO_TEST_LABELS_HINT,
    wrapper_directories=(
        "seg",
        "bdd100k/seg",
        "bdd100k",
        "{any}/bdd100k/seg",
        "{any}/bdd100k",
        "bdd100k_{any}",
    ),
    unique_stems=True,
    bad_frames=dict.fromkeys(
        (
            *("3d581db5-2564fb7e", "52e3fd10-c205dec2", "781756b0-61e0a182", "78ac84ba-07bd30c2"),
            *("80a9e37d-e4548ac1", "9342e334-33d167eb"),
        ),
        "its image does not match its label",
    ),
    orphan_labels=frozenset(
        (
            *("fee92217-63b3f87f", "ff1e4d6d-f4d85cfd", "ff3d3536-04986e25", "ff3da814-c3463a43"),
            *("ff55861e-a06b953c", "ff7b98c7-3cb964ac"),
        )
    ),
    download_hint="It needs the 10K images and the semantic segmentation labels; images/100k is another set.",
)

_MAPILLARY_NAME_PATTERN = r"[\w-]{22}"
_MAPILLARY = DatasetSpec(
    "mapillary",
    "Mapillary Vistas",
    [
        *_add_converted_layouts(
            DatasetLayout("{split}/images", "{split}/v1.2/labels", labels.MAPILLARY_A_READER),
            DatasetLayout(
                "{split}/images",
                "{split}/labels",
                labels.MAPILLARY_A_READER,
                name_pattern=_MAPILLARY_NAME_PATTERN,
            ),
        ),
        DatasetLayout("{split}/images", "{split}/v2.0/labels", labels.MAPILLARY_V2_READER),
        DatasetLayout("{split}/ColorImage", "segmentation_trainid/{split}/Segmentation", _CONVERTED_READER),
    ],
    {"training": "train", "validation": "val"},
    split_hint=_NO_TEST_LABELS_HINT,
    marker_files=("config.json", "config_v1.2.json"),
    unique_stems=True,
)
_MAPILLARY_B = replace(
    _MAPILLARY,
    name="mapillary-b",
    layouts=[
        *(
            replace(layout, reader=labels.MAPILLARY_B_READER)
            for layout in _MAPILLARY.layouts
            if layout.reader is labels.MAPILLARY_A_READER
        ),
        DatasetLayout(
            "{split}_img",
            "{split}_label",
            labels.build_train_id_reader("Rein's halved train ids (mapping B)"),
            name_pattern=_MAPILLARY_NAME_PATTERN,
        ),
    ],
    wrapper_directories=("half",),
    download_hint="Mapping B needs the v1.2 labels.",
    split_directories={"training": "train", "validation": "val", "val": "val"},
)

_ACDC = DatasetSpec(
    "acdc",
    "ACDC",
    [
        DatasetLayout(f"rgb_anon/{directories}", f"gt/{directories}", reader, "_rgb_anon", label_suffix)
        for directories in ("{condition}/{split}", "{split}")
        for reader, label_suffix in (
            (_TRAIN_ID_READER, "_gt_labelTrainIds"),
            (labels.CITYSCAPES_READER, "_gt_labelIds"),
        )
    ],
    _TRAIN_AND_VAL,
    split_hint=_NO_TEST_LABELS_HINT,
    wrapper_directories=("rgb_anon_trainvaltest", "gt_trainval"),
    unique_stems=True,
    download_hint="Unpack rgb_anon_trainvaltest.zip and gt_trainval.zip into one directory.",
)

_KITTI = DatasetSpec(
    "kitti",
    "KITTI",
    _add_converted_layouts(
        DatasetLayout("training/image_2", "training/semantic", labels.CITYSCAPES_READER),
        DatasetLayout("image_2", "semantic", labels.CITYSCAPES_READER),
        DatasetLayout(
            "images/validation", "labels/validation", labels.CITYSCAPES_READER, name_pattern=r"\d{6}_10"
        ),
    ),
    split_hint="Without a split, all its labelled frames are used.",
    wrapper_directories=("data_semantics",),
    unique_stems=True,
    download_hint="The download is data_semantics.zip of the 2015 benchmark.",
)

_IDD = DatasetSpec(
    "idd",
    "IDD",
    [
        DatasetLayout(
            "leftImg8bit/{split}",
            "gtFine/{split}",
            IddReader(labels.IDD_LABEL_MAP),
            "_leftImg8bit",
            "_gtFine_polygons",
            name_pattern=r"(?!.+_\d+_\d+$).+",  # Cityscapes has the same directories, but other names
        )
    ],
    _TRAIN_AND_VAL,
    split_hint=_NO_TEST_LABELS_HINT,
    wrapper_directories=("IDD_Segmentation", "idd20kII"),
    edition=_detect_idd_edition,
    download_hint="The download is idd-segmentation.tar.gz; IDD Lite is another set.",
)

PUBLIC_DATASETS = {
    spec.name: spec
    for spec in (_CITYSCAPES, _GTA5, _SYNTHIA, _BDD100K, _MAPILLARY, _MAPILLARY_B, _ACDC, _KITTI, _IDD)
}
