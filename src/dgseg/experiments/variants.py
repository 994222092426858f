"""Loading and scoring the model variants of a plan."""

from collections.abc import Hashable, Sequence

from dgseg.data.dataset import LabelledDataset
from dgseg.evaluation.records import EvalResult
from dgseg.experiments.plans import EvalColumn, ModelVariant
from dgseg.experiments.shared_encoders import SharedEncoderRunner, fold_with_encoder_cache
from dgseg.experiments.style_shift import score_under_shift
from dgseg.hardware import Hardware
from dgseg.inference.ensembles import Ensemble
from dgseg.inference.predictor import Predictor
from dgseg.methods.averaging.settings import AverageSettings
from dgseg.modelfile.averaging import average_models
from dgseg.modelfile.build import ConfiguredModel
from dgseg.modelfile.storage import load_model


def get_group_key(variant: ModelVariant) -> Hashable:
    """Variants with equal keys have common encoders, so scoring them jointly saves forward passes."""
    if variant.ensemble:
        return "ensembles", variant.members[0]
    # A method may couple the encoder to the head, which rules out a common encoder.
    if variant.scope == "encoder" and not variant.members[0].run.recipe.methods:
        return "decoders", variant.members
    return variant


def score_variant_group(
    variants: Sequence[ModelVariant], column: EvalColumn, dataset: LabelledDataset, hardware: Hardware
) -> list[EvalResult]:
    """Score `variants` that have one group key. `dataset` is the validated dataset of `column`."""
    first, evaluator = variants[0], column.evaluator
    if len(variants) == 1 and not first.ensemble:
        predictor = Predictor.from_model(_load_variant(first), hardware)
        if column.shifted:
            return [score_under_shift(evaluator, predictor, first.title, dataset)]
        return [evaluator.score_dataset(predictor, first.title, dataset)]
    build_predictors = _build_ensemble_predictors if first.ensemble else _build_decoder_predictors
    titles = [variant.title for variant in variants]
    return evaluator.score_jointly(
        list(zip(titles, build_predictors(variants, hardware), strict=True)), dataset
    )


def _load_variant(variant: ModelVariant) -> ConfiguredModel:
    paths = [member.path for member in variant.members]
    if variant.scope is None:
        return load_model(paths[0])
    return average_models(paths, AverageSettings(scope=variant.scope, decoder=variant.decoder))


def _build_decoder_predictors(variants: Sequence[ModelVariant], hardware: Hardware) -> list[Predictor]:
    predictors, encoder = [], None
    for model in map(_load_variant, variants):
        network = fold_with_encoder_cache(model.network, hardware)
        network.encoder = encoder = encoder or network.encoder
        predictors.append(Predictor(SharedEncoderRunner(network, hardware), model.config))
    return predictors


def _build_ensemble_predictors(variants: Sequence[ModelVariant], hardware: Hardware) -> list[Predictor]:
    networks, configs = {}, {}
    for member in dict.fromkeys(member for variant in variants for member in variant.members):
        model = load_model(member.path)
        networks[member], configs[member] = fold_with_encoder_cache(model.network, hardware), model.config
    return [
        Predictor(
            SharedEncoderRunner(Ensemble([networks[member] for member in members], kind, decoder), hardware),
            configs[members[decoder]],
        )
        for members, _, kind, decoder in variants
        if kind
    ]
