"""`Trainer`: the public interface for training in memory."""

import os
from collections.abc import Sequence

from dgseg import processes
from dgseg.data.dataset import LabelledDataset
from dgseg.data.discovery.loading import DataLike, open_dataset, open_datasets
from dgseg.errors import DgsegError
from dgseg.exports.loading import open_predictor
from dgseg.files import PathLike, ensure_list, expand_path
from dgseg.hardware import Hardware, resolve_hardware
from dgseg.inference.predictor import Predictor
from dgseg.messages import format_option
from dgseg.methods.protocol import Method
from dgseg.modelfile.averaging import average_models
from dgseg.modelfile.build import ConfiguredModel, copy_to_cpu
from dgseg.modelfile.loading import open_model
from dgseg.modelfile.parsing import is_onnx_path
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.recipes.recipe import Recipe
from dgseg.recipes.resolve import resolve_recipe
from dgseg.training.batches import exit_if_bootstrapping_worker
from dgseg.training.data import TrainingInputs
from dgseg.training.dataset import SegDataset
from dgseg.training.loop import TrainingCallback
from dgseg.training.member import MemberTrainer
from dgseg.training.plan import build_training_plan
from dgseg.training.step import validate_batch_size
from dgseg.training.teacher import Teacher

DatasetsLike = DataLike | Sequence[DataLike]
UnlabelledLike = PathLike | SegDataset | Sequence[PathLike | SegDataset]
IN_MEMORY_MODEL_NAME = "a model in memory"
"""What a recipe stores as `init` or `teacher` if that was a `Predictor`."""


class Trainer:
    """Trains a recipe in memory. The constructor validates all inputs, and writes nothing.

    Args:
        recipe: a `Recipe`, a shipped name or a TOML file.
        sources: the labelled datasets to train on, as paths or `SegDataset`s.
        dev: datasets to score during training. The scores go to the callbacks, and do not affect the weights.
        eval: datasets that will be scored afterwards. One that contains a training image is rejected.
        unlabelled: images, videos and directories of them, for a teacher or a method that uses them.
        teacher: a trained model to distil, as a path or a `Predictor` with any options. It labels the
            `unlabelled` images, or the images of `sources` if there are none.
        init: a trained model to fine-tune, as a path or a `Predictor`. It is not modified.
        methods: custom training-only `Method`s. Every member gets a copy.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "fp32", "bf16" or "fp16".
        progress: receives messages. By default they go to `logging` and `warnings`.
    """

    def __init__(
        self,
        recipe: PathLike | Recipe,
        sources: DatasetsLike,
        *,
        dev: DatasetsLike = (),
        eval: DatasetsLike = (),
        unlabelled: UnlabelledLike = (),
        teacher: PathLike | Predictor | None = None,
        init: PathLike | Predictor | None = None,
        methods: Sequence[Method] = (),
        device: str = "auto",
        precision: str = "auto",
        progress: Progress = DEFAULT_PROGRESS,
    ) -> None:
        exit_if_bootstrapping_worker()
        recipe = record_model_paths(resolve_recipe(recipe), init, teacher)
        hardware = resolve_hardware(device, precision)
        self.members: list[Predictor] = []
        """The members that the last `fit` has finished, on the CPU."""
        self._current_member: MemberTrainer | None = None
        processes.init_distributed(hardware.device)
        with processes.run_main_process_first():
            validate_batch_size(recipe, hardware)
            datasets, dev_sets = open_sources(sources), open_datasets(dev)
            targets = open_datasets([*dev_sets, *open_datasets(eval)])
            paths = [
                item.directory if isinstance(item, SegDataset) else item for item in ensure_list(unlabelled)
            ]
            initial_model = _open_initial_model(recipe.init, init)
            initial_config = initial_model.config if initial_model else None
            self.plan = build_training_plan(
                recipe,
                TrainingInputs(datasets, targets, len(dev_sets), paths, initial_config),
                initial_model,
                _open_teacher(recipe.teacher, teacher, hardware),
                ensure_list(methods),
                hardware,
                progress,
            )

    @property
    def recipe(self) -> Recipe:
        """The recipe, with its "auto" settings resolved."""
        return self.plan.recipe

    def fit(self, steps: int | None = None, callbacks: Sequence[TrainingCallback] = ()) -> Predictor:
        """Train all members from the initial weights, and return their average, or the only member.

        Args:
            steps: the steps per member for this call, instead of the recipe's. The schedules scale with it.
            callbacks: functions that get a `TrainingLog` every ten steps, at the end, and with dev scores.
        """
        plan = self.plan if steps is None else self.plan.with_steps(steps)
        self.members = []
        for index in range(plan.recipe.member_count):
            self._current_member = None  # frees the device memory before the next member is built
            self._current_member = MemberTrainer(plan, index)
            model = copy_to_cpu(self._current_member.fit(ensure_list(callbacks)))
            self.members.append(Predictor.from_model(model, resolve_hardware("cpu", "fp32")))
        if len(self.members) == 1:
            return plan.build_predictor(copy_to_cpu(model))
        models = [member.model for member in self.members]
        return plan.build_predictor(average_models(models, plan.recipe.average, "train"))

    def current(self) -> Predictor:
        """Return a copy of the member in training with its current weights, in a callback or after Ctrl-C."""
        if self._current_member is None:
            raise DgsegError("Nothing has been trained yet. Call fit first.")
        return self._current_member.build_snapshot()


def _open_initial_model(name: str, argument: PathLike | Predictor | None) -> ConfiguredModel | None:
    if isinstance(argument, Predictor):
        return copy_to_cpu(argument.model)
    _validate_model_path(name, "init")
    return open_model(name) if name else None


def _open_teacher(name: str, argument: PathLike | Predictor | None, hardware: Hardware) -> Teacher | None:
    if isinstance(argument, Predictor):
        return Teacher(argument, "The teacher")
    if not name:
        return None
    _validate_model_path(name, "teacher")
    device, precision = str(hardware.device), hardware.precision
    if is_onnx_path(expand_path(name)):  # its runtime may not support the GPU
        device, precision = "cpu" if device == "cpu" else "auto", "fp32"
    return Teacher(open_predictor(name, device, precision), name)


def _validate_model_path(name: str, option: str) -> None:
    if name == IN_MEMORY_MODEL_NAME:
        raise DgsegError(
            "This run had a Predictor as ", format_option(option), ". Save it, and pass the file."
        )


def open_sources(sources: DatasetsLike) -> list[LabelledDataset]:
    """Duplicates are kept: a source that is passed twice is sampled twice as often."""
    return [open_dataset(source, "train") for source in ensure_list(sources)]


def record_model_paths(
    recipe: Recipe, init: PathLike | Predictor | None, teacher: PathLike | Predictor | None
) -> Recipe:
    """Return `recipe` with its `init` and `teacher` settings set from the arguments that are not None."""
    names = {
        key: IN_MEMORY_MODEL_NAME if isinstance(model, Predictor) else os.fspath(model)
        for key, model in (("init", init), ("teacher", teacher))
        if model is not None
    }
    return recipe.changed(names) if names else recipe
