"""`TrainingPlan`: everything that determines a training, resolved and validated once."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch

from dgseg.data.classes import extend_colours
from dgseg.data.unlabelled import UnlabelledSet
from dgseg.errors import DgsegError
from dgseg.hardware import Hardware
from dgseg.inference.predictor import Predictor
from dgseg.messages import format_command, format_option
from dgseg.methods.averaging.weights import list_tensors_in_scope
from dgseg.methods.protocol import Method, get_methods
from dgseg.modelfile.build import ConfiguredModel, build_network, copy_to_cpu
from dgseg.modelfile.config import ModelConfig
from dgseg.modelfile.fine_tuning import check_same_architecture, load_for_finetuning
from dgseg.modelfile.leakage import check_no_data_leakage, find_unknown_training
from dgseg.modelfile.pretrained import PretrainedWeights, load_pretrained
from dgseg.modelfile.tensors import StateDict
from dgseg.models.segmenter import Segmenter
from dgseg.progress import Progress
from dgseg.recipes.recipe import Recipe
from dgseg.training.auto_settings import choose_head_step_count, resolve_auto_settings
from dgseg.training.compression import prune_encoder
from dgseg.training.data import TrainingData, TrainingInputs, load_training_data
from dgseg.training.provenance import build_model_config
from dgseg.training.seeds import fork_rng
from dgseg.training.self_teacher import build_initial_teacher, choose_pseudo_label_count
from dgseg.training.teacher import Teacher, TeacherLabels
from dgseg.training.tuning import select_trainable_blocks


@dataclass(frozen=True)
class TrainingPlan:
    """The result of `build_training_plan`. A resume or another step count derives a new plan."""

    requested_recipe: Recipe
    recipe: Recipe
    """`requested_recipe` with its "auto" settings resolved."""
    data: TrainingData
    initial_model: ConfiguredModel | None
    """The model that is fine-tuned or adapted, on the CPU."""
    initial_weights: PretrainedWeights
    teacher: Teacher | None
    custom_methods: Sequence[Method]
    """The caller's training-only methods, in addition to the recipe's."""
    hardware: Hardware
    progress: Progress

    def with_steps(self, steps: int) -> Self:
        overrides = {"steps": steps}
        if "tuning.head_steps" in self.requested_recipe.unresolved_keys:
            overrides["tuning.head_steps"] = choose_head_step_count(self.recipe, steps)
        return replace(self, recipe=self.recipe.changed(overrides))

    @cached_property
    def config(self) -> ModelConfig:
        """The configuration of all members, without the details of one member."""
        teacher = self.teacher.provenance if self.teacher else None
        config = build_model_config(
            self.recipe, self.data, self.initial_weights, self.custom_methods, teacher
        )
        if self.recipe.adapt and self.initial_model:
            colours = extend_colours(self.initial_model.config.colours, config.classes)
            return config.model_copy(update={"colours": colours})
        return config

    @property
    def self_teacher(self) -> ConfiguredModel | None:
        """The initial model, if it is the one that pseudo-labels the unlabelled images."""
        is_requested = self.recipe.adapt and self.recipe.self_teacher == "initial"
        return self.initial_model if is_requested and self.data.unlabelled and not self.teacher else None

    @cached_property
    def teacher_labels(self) -> Sequence[TeacherLabels]:
        """The teacher's labels for the unlabelled images, or else for the sources. First use runs it."""
        teacher, max_count = self.teacher, self.recipe.teacher_pictures
        if model := self.self_teacher:
            teacher = build_initial_teacher(copy_to_cpu(model), self.data, self.hardware, self.progress)
            max_count = min(max_count, choose_pseudo_label_count(self.recipe, self.data))
        if not teacher:
            return ()
        image_sets = self.data.unlabelled or [
            UnlabelledSet.from_source(source.training_stats) for source in self.data.sources
        ]
        count = max(1, max_count // len(image_sets))
        return [
            teacher.label_images(images.subsample(count), self.data.classes, self.progress)
            for images in image_sets
        ]

    @cached_property
    def _encoder_weights(self) -> StateDict:
        if not self.config.architecture.encoder.pruning:
            return self.initial_weights.tensors
        self.progress.note("Pruning the encoder")
        return prune_encoder(self.initial_weights, self.config, self.recipe, self.data)

    def build_initial_network(self) -> tuple[Segmenter, dict[str, Method], str]:
        """Return an untrained member, its training-only methods, and a note on what `init` provided."""
        network = build_network(self.config, None if self.initial_model else self._encoder_weights)
        note = ""
        if self.initial_model:
            note = load_for_finetuning(ConfiguredModel(network, self.config), self.initial_model)
        methods = {
            name: settings.attach(network, self.config.architecture.domains)
            for name, settings in self.recipe.methods.items()
            if not settings.stored
        }
        methods |= {f"own-{index}": deepcopy(method) for index, method in enumerate(self.custom_methods)}
        return network, methods, note

    def build_predictor(self, model: ConfiguredModel) -> Predictor:
        """Move `model` to the training device, for inference in fp32."""
        return Predictor.from_model(model, Hardware(self.hardware.device, "fp32"))

    def build_initial_predictor(self) -> Predictor:
        assert self.initial_model is not None
        return self.build_predictor(copy_to_cpu(self.initial_model))


def build_training_plan(
    recipe: Recipe,
    inputs: TrainingInputs,
    initial_model: ConfiguredModel | None,
    teacher: Teacher | None,
    custom_methods: Sequence[Method],
    hardware: Hardware,
    progress: Progress,
) -> TrainingPlan:
    """Load the weights and the data, resolve "auto" settings, and raise any error that can be foreseen."""
    if initial_model:
        check_same_architecture(recipe.encoder, recipe.head, initial_model.config, recipe.init)
        weights = PretrainedWeights.from_model(initial_model, recipe.encoder.drop_path, recipe.init)
    else:
        weights = load_pretrained(recipe.encoder, recipe.seed)
    data = load_training_data(recipe, inputs, progress)
    plan = TrainingPlan(
        requested_recipe=recipe,
        recipe=resolve_auto_settings(
            recipe,
            data.sources,
            hardware.device.type == "cpu",
            data.has_new_labels,
        ),
        data=data,
        initial_model=initial_model,
        initial_weights=_check_initial_weights(weights, recipe, data, progress),
        teacher=teacher,
        custom_methods=custom_methods,
        hardware=hardware,
        progress=progress,
    )
    if teacher:
        teacher.validate_classes(data.classes)
        for target in data.targets:
            check_no_data_leakage(teacher.provenance, target, teacher.name)
    _check_network(plan)
    return plan


def _check_initial_weights(
    weights: PretrainedWeights, recipe: Recipe, data: TrainingData, progress: Progress
) -> PretrainedWeights:
    """Reject data leakage. Return `weights`, marked if their training images are unknown."""
    provenance = weights.provenance
    if not provenance:
        return weights
    for target in data.targets:
        check_no_data_leakage(provenance, target, recipe.init or recipe.encoder.weights)
    candidates = (find_unknown_training(provenance, target.dataset) for target in data.targets)
    unknown_training = next(filter(None, candidates), provenance.unknown_training)
    if not unknown_training:
        return weights
    progress.warn(
        f"The initial weights include {unknown_training}, on unknown images. Scores are "
        "marked, since those images may overlap the evaluation sets."
    )
    return replace(weights, provenance=provenance.model_copy(update={"unknown_training": unknown_training}))


def _check_network(plan: TrainingPlan) -> None:
    """Build the network once, so that settings that do not fit it fail before anything is written."""
    recipe = plan.recipe
    with fork_rng(torch.device("cpu")):
        network, methods, note = plan.build_initial_network()
    list_tensors_in_scope(network, recipe.average.scope)
    select_trainable_blocks(network.encoder, recipe.tuning)
    uses_unlabelled = any(method.uses_unlabelled for method in (get_methods(network) | methods).values())
    if uses_unlabelled and not (plan.data.unlabelled or plan.teacher):
        raise DgsegError(
            "A method needs unlabelled images. Pass them with ", format_option("unlabelled"), "."
        )
    if plan.data.unlabelled and not uses_unlabelled:
        raise DgsegError(
            "No method of this recipe uses unlabelled images. Add ",
            format_option("teacher"),
            ", or pass ",
            format_option("unlabelled"),
            " to ",
            format_command("adapt"),
            " after this training instead.",
        )
    if note and not recipe.adapt:
        plan.progress.note(f"Fine-tuning {recipe.init}. {note}")
