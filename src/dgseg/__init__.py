"""Domain-generalized semantic segmentation: train on the images you can label, run on unseen ones."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dgseg.errors import DgsegError as DgsegError
from dgseg.errors import DgsegWarning as DgsegWarning

if TYPE_CHECKING:
    from dgseg.api.adapt import adapt as adapt
    from dgseg.api.average import average as average
    from dgseg.api.bench import bench as bench
    from dgseg.api.check import check as check
    from dgseg.api.compare import compare as compare
    from dgseg.api.evaluate import evaluate as evaluate
    from dgseg.api.export import export as export
    from dgseg.api.info import info as info
    from dgseg.api.label import LabelProject as LabelProject
    from dgseg.api.load import load as load
    from dgseg.api.pick import pick as pick
    from dgseg.api.predict import predict as predict
    from dgseg.api.predict import stream as stream
    from dgseg.api.report import write_report as write_report
    from dgseg.api.reproduce import reproduce as reproduce
    from dgseg.api.score import score as score
    from dgseg.api.serve import create_app as create_app
    from dgseg.api.serve import serve as serve
    from dgseg.api.sweep import sweep as sweep
    from dgseg.api.train import train as train
    from dgseg.evaluation.records import EvalResults as EvalResults
    from dgseg.inference.predictor import Prediction as Prediction
    from dgseg.inference.predictor import Predictor as Predictor
    from dgseg.media.georeference import Georeference as Georeference
    from dgseg.media.georeference import read_georeference as read_georeference
    from dgseg.methods.averaging.weights import average_modules as average_modules
    from dgseg.methods.spcnet.clustering import SemanticClustering as SemanticClustering
    from dgseg.methods.spcnet.custom_loop import spcnet_losses as spcnet_losses
    from dgseg.methods.spcnet.custom_loop import update_bases as update_bases
    from dgseg.methods.spcnet.projection import StyleProjection as StyleProjection
    from dgseg.outputs.measurements import Measurement as Measurement
    from dgseg.outputs.measurements import measure_mask as measure_mask
    from dgseg.outputs.polygons import extract_polygons as extract_polygons
    from dgseg.outputs.segmented import Segmented as Segmented
    from dgseg.recipes.recipe import Recipe as Recipe
    from dgseg.training.dataset import SegDataset as SegDataset
    from dgseg.training.loop import TrainingLog as TrainingLog
    from dgseg.training.trainer import Trainer as Trainer

    __version__: str

# These names are imported lazily, so that `dgseg --help` and settings validation do not import torch.
_MODULE_BY_NAME = {
    "EvalResults": "evaluation.records",
    "Georeference": "media.georeference",
    "LabelProject": "api.label",
    "Measurement": "outputs.measurements",
    "Prediction": "inference.predictor",
    "Predictor": "inference.predictor",
    "Recipe": "recipes.recipe",
    "SegDataset": "training.dataset",
    "Segmented": "outputs.segmented",
    "SemanticClustering": "methods.spcnet.clustering",
    "StyleProjection": "methods.spcnet.projection",
    "Trainer": "training.trainer",
    "TrainingLog": "training.loop",
    "adapt": "api.adapt",
    "average": "api.average",
    "average_modules": "methods.averaging.weights",
    "bench": "api.bench",
    "check": "api.check",
    "compare": "api.compare",
    "create_app": "api.serve",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "extract_polygons": "outputs.polygons",
    "info": "api.info",
    "load": "api.load",
    "measure_mask": "outputs.measurements",
    "pick": "api.pick",
    "predict": "api.predict",
    "read_georeference": "media.georeference",
    "reproduce": "api.reproduce",
    "score": "api.score",
    "serve": "api.serve",
    "spcnet_losses": "methods.spcnet.custom_loop",
    "stream": "api.predict",
    "sweep": "api.sweep",
    "train": "api.train",
    "update_bases": "methods.spcnet.custom_loop",
    "write_report": "api.report",
}
_TORCH_FREE_NAMES = (
    *(
        "Prediction",
        "Predictor",
        "Recipe",
        "Segmented",
        "check",
        "create_app",
        "load",
        "predict",
        "serve",
        "stream",
    ),
    *("Georeference", "Measurement", "extract_polygons", "measure_mask", "read_georeference"),
)

__all__ = ["DgsegError", "DgsegWarning", *_MODULE_BY_NAME]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("dgseg")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'dgseg' has no attribute {name!r}")
    if name not in _TORCH_FREE_NAMES:
        import_module("dgseg.threads").import_torch()
    return getattr(import_module(f"dgseg.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
