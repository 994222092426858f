"""Training one member of a `TrainingPlan`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from dgseg import processes
from dgseg.data.classes import normalise_class_name
from dgseg.errors import format_list
from dgseg.evaluation.records import EvalResult
from dgseg.evaluation.scoring import Evaluator
from dgseg.hardware import Hardware
from dgseg.inference.predictor import Predictor
from dgseg.methods.protocol import get_methods
from dgseg.modelfile.build import ConfiguredModel, copy_to_cpu
from dgseg.modelfile.storage import save_model
from dgseg.models.segmenter import Segmenter
from dgseg.recipes.auto_settings import AUTO_KEYS
from dgseg.signals import DeferredSignal, defer_signals
from dgseg.training.auto_settings import describe_auto_settings
from dgseg.training.calibration import (
    add_logit_offsets,
    compute_area_offsets,
    has_classifier_bias,
    sample_source_logits,
)
from dgseg.training.collapse_detection import CollapseDetector
from dgseg.training.compression import round_encoder_weights
from dgseg.training.head_warmup import warm_up_head
from dgseg.training.loop import TrainingCallback, TrainingLoop
from dgseg.training.plan import TrainingPlan
from dgseg.training.samples import TrainingSamples
from dgseg.training.seeds import derive_seed, fork_rng, seed_device
from dgseg.training.self_teacher import average_with_initial_model
from dgseg.training.step import NetworkTrainer


class MemberTrainer:
    """Builds member `index`, whose seed determines its head, its sample order and its augmentation.

    `fit` trains it to the end. To run single steps instead, use `network_trainer`.
    """

    def __init__(self, plan: TrainingPlan, index: int = 0) -> None:
        self._plan, self._index = plan, index
        seed, preset = derive_seed(plan.recipe.seed, index), plan.recipe.members.presets[index]
        self._config = plan.config.with_details(
            member=index,
            preset=preset,
            seed=seed,
            trained_on=str(plan.hardware),
            processes=processes.get_world_size(),
        )
        self._final_model: ConfiguredModel | None = None
        _log_resolved_settings(plan)
        teacher_labels = plan.teacher_labels
        with _use_training_context(plan.hardware):
            seed_device(plan.hardware.device, seed)
            network, training_methods, _ = plan.build_initial_network()
            methods = [*get_methods(network).values(), *training_methods.values()]
            samples = TrainingSamples(
                plan.data, plan.recipe, preset, plan.config.normalisation, methods, seed, teacher_labels
            )
            self.network_trainer = NetworkTrainer(
                network, samples, plan.recipe, plan.hardware, training_methods
            )

    def fit(
        self,
        callbacks: Sequence[TrainingCallback] = (),
        checkpoint_path: Path | None = None,
        model_path: Path | None = None,
    ) -> ConfiguredModel:
        """Train the member, and save it to `model_path`.

        Training resumes from `checkpoint_path` if that exists, and a stop signal saves to it.
        """
        plan, trainer = self._plan, self.network_trainer
        with _use_training_context(plan.hardware):
            dev_scorer = self._score_dev_sets if plan.data.inputs.dev_count else None
            detector = self._build_collapse_detector()
            loop = TrainingLoop(
                trainer, self._index, checkpoint_path, callbacks, plan.progress, dev_scorer, detector
            )
            if plan.recipe.tuning.head_steps and not loop.completed_steps:
                start_time = time.monotonic()
                warm_up_head(trainer, plan.progress)
                trainer.training_seconds += time.monotonic() - start_time
            with defer_signals() if checkpoint_path else nullcontext(DeferredSignal()) as deferred:
                loop.run(f"Training {plan.recipe.member_names[self._index]} on {plan.hardware}", deferred)
                model = self._final_model = self._finalize_model()
                with processes.synchronize_errors():
                    if model_path and processes.is_main_process():
                        save_model(model, model_path)
                        if checkpoint_path:
                            checkpoint_path.unlink(missing_ok=True)
            loop.finish()
        return model

    def build_snapshot(self) -> Predictor:
        """Return a copy of the member with its current weights."""
        config = self._config.with_details(stopped_in_step=self.network_trainer.step + 1)
        return self._plan.build_predictor(copy_to_cpu(ConfiguredModel(self._get_current_network(), config)))

    def _get_current_network(self) -> Segmenter:
        return self._final_model.network if self._final_model else self.network_trainer.get_trained_network()

    def _finalize_model(self) -> ConfiguredModel:
        """Return the trained model, after the steps that follow the last optimiser step."""
        plan, trainer, start_time = self._plan, self.network_trainer, time.monotonic()
        model = ConfiguredModel(trainer.get_trained_network(), self._config)
        if initial_model := plan.self_teacher:
            average_with_initial_model(model, initial_model)
        if plan.recipe.tuning.calibrate_area and plan.data.sources and has_classifier_bias(model.network):
            predictor = Predictor.from_model(copy_to_cpu(model), plan.hardware)
            sample = sample_source_logits(predictor, plan.data, plan.recipe.augment.close_gaps, plan.progress)
            is_inflated = plan.recipe.loss.thin_recall > 0  # a recall term does not penalise false positives
            add_logit_offsets(model.network, compute_area_offsets(sample, limit_area=is_inflated))
        if plan.recipe.tuning.round_weights:
            round_encoder_weights(model.network)
        seconds = trainer.training_seconds + time.monotonic() - start_time
        return ConfiguredModel(model.network, self._config.with_details(training_seconds=seconds))

    def _build_collapse_detector(self) -> CollapseDetector | None:
        plan = self._plan
        if not (plan.recipe.adapt and plan.recipe.watch and plan.data.unlabelled):
            return None
        return CollapseDetector(plan.data, plan.build_initial_predictor(), self.build_snapshot)

    def _score_dev_sets(self) -> list[EvalResult]:
        data = self._plan.data
        model = ConfiguredModel(self._get_current_network(), self._config)
        predictor = self._plan.build_predictor(model)
        dev_sets = data.targets[: data.inputs.dev_count]
        return [Evaluator().score_dataset(predictor, "", stats.dataset) for stats in dev_sets]


@contextmanager
def _use_training_context(hardware: Hardware) -> Iterator[None]:
    """Enable autograd on the training device, and restore the caller's random state afterwards."""
    with fork_rng(hardware.device), hardware.use_device(), torch.inference_mode(False), torch.enable_grad():
        yield


def _log_resolved_settings(plan: TrainingPlan) -> None:
    if any(AUTO_KEYS[key] for key in plan.requested_recipe.unresolved_keys):
        plan.progress.note(describe_auto_settings(plan.recipe, plan.config.resize, plan.data.sources))
    for source in plan.data.sources:
        dataset, gap_keys = source.stats.dataset, set(map(normalise_class_name, source.gap_classes))
        if names := [name for name in dataset.classes if normalise_class_name(name) in gap_keys]:
            plan.progress.note(
                f"Closing rendering gaps in {format_list(names, 20)} of {dataset.name}. "
                "To keep them, set 'augment.close_gaps' to 0."
            )
