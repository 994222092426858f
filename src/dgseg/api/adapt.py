"""`dgseg adapt`."""

from typing import Unpack

from dgseg.api.model_reference import ModelReference
from dgseg.api.train import RunKeywords, train
from dgseg.evaluation.records import EvalResults
from dgseg.files import PathLike, ensure_list
from dgseg.inference.predictor import Predictor
from dgseg.recipes.adaptation import build_adaptation_recipe
from dgseg.training.trainer import IN_MEMORY_MODEL_NAME, DatasetsLike, UnlabelledLike, open_sources


def adapt(
    model: PathLike | Predictor,
    out: PathLike,
    *,
    source: DatasetsLike = (),
    unlabelled: UnlabelledLike = (),
    **options: Unpack[RunKeywords],
) -> EvalResults:
    """Fine-tune a copy of a trained model on target-domain images, in a run directory.

    Every result has `against`: the paired difference to the initial model. If the adapted model is worse on
    an `eval` or `dev` dataset, it is saved as `rejected.safetensors` and `DgsegError` is raised.

    Args:
        model: a model file, run directory, SegFormer checkpoint or `Predictor`.
        out: the run directory.
        source: labelled datasets, such as simulator frames and a few real ones. Classes that `model`
            lacks are appended to it.
        unlabelled: images, videos and directories of them.
        options: `teacher`, `eval`, `dev`, `held_out`, `steps`, `seed`, `set`, `callbacks`, `tracker`,
            `device`, `precision`, `overwrite` and `progress`; see `train`. The default teacher is `model`
            at three scales or, with new labels, its moving average. `steps`, `seed` and `set` override the
            model's recipe; the default is 40% of its steps.
    """
    reference = ModelReference(model, IN_MEMORY_MODEL_NAME)
    config = reference.open_model().config
    sources, images = open_sources(source), ensure_list(unlabelled)
    recipe = build_adaptation_recipe(config, reference.name, sources, bool(images))
    return train(recipe, sources, out, init=model, unlabelled=images, **options)
