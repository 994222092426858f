"""The training loop of one network: resuming, logging, checkpointing and stopping."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from dgseg import processes
from dgseg.errors import DgsegError, format_list, is_out_of_memory
from dgseg.evaluation.records import EvalResult, get_primary_score
from dgseg.launch import OtherRankError
from dgseg.messages import Message, format_option, format_overrides
from dgseg.methods.protocol import Batch, Losses
from dgseg.progress import Progress
from dgseg.signals import DeferredSignal, raise_for_signal
from dgseg.training.checkpoint import load_checkpoint, save_checkpoint
from dgseg.training.step import NetworkTrainer

_LOG_INTERVAL = 10
_ERROR_STOP_CODE = -1
"""Ranks exchange a stop code before every step: 0 to continue, a signal number, or this."""


class TrainingLog(NamedTuple):
    """The argument of a callback. Under torchrun, only rank 0 calls callbacks."""

    member: int
    step: int
    """The number of completed steps, out of `steps`."""
    steps: int
    metrics: dict[str, float]
    """Either "loss/…" as means since the last call, "lr/…" and the methods' curves; or "dev …/…" scores."""


TrainingCallback = Callable[[TrainingLog], object]


class TrainingLoop:
    """Runs the remaining steps of `trainer`, from `checkpoint_path` if that file exists.

    Args:
        dev_scorer: scores the current network on the dev sets.
        collapse_detector: receives the step and whether it is the last, at checkpoints and at the end. It
            raises to stop the training.
    """

    def __init__(
        self,
        trainer: NetworkTrainer,
        member_index: int,
        checkpoint_path: Path | None,
        callbacks: Sequence[TrainingCallback],
        progress: Progress,
        dev_scorer: Callable[[], list[EvalResult]] | None = None,
        collapse_detector: Callable[[int, bool], None] | None = None,
    ) -> None:
        self.trainer = trainer
        self._member_index = member_index
        self._checkpoint_path = checkpoint_path
        self._callbacks = callbacks if processes.is_main_process() else ()
        self._progress = progress
        self._dev_scorer = dev_scorer
        self._collapse_detector = collapse_detector
        self.completed_steps = 0
        with processes.synchronize_errors():
            if checkpoint_path and checkpoint_path.exists():
                self.completed_steps = load_checkpoint(checkpoint_path, trainer)
        self._saved_step = self.completed_steps
        if len(set(processes.all_gather_int(self.completed_steps))) > 1:
            raise DgsegError(
                f"The machines read different versions of {checkpoint_path}. Repeat the command."
            )
        self._callback_error: BaseException | None = None
        """The first exception from a callback. It is raised once the progress is saved."""
        self._pending_losses: list[Losses] = []
        """The losses since the last log. They stay on the device until then."""
        self._status = ""

    def run(self, title: str, deferred: DeferredSignal) -> None:
        """Exhaust `iter_steps`, with a progress bar."""
        if self.completed_steps:
            self._progress.note(f"{title}: resuming after step {self.completed_steps}")
        with (
            self._progress.task(title, self.trainer.steps, self.completed_steps) as advance,
            closing(self.iter_steps(deferred)) as steps,
        ):
            for _ in steps:
                advance(self._status)

    def iter_steps(self, deferred: DeferredSignal) -> Generator[int, None, None]:
        """Train one step per iteration, and yield the number of completed steps.

        A `deferred` signal, an unreadable file or a callback's exception saves a checkpoint and is raised.
        """
        trainer = self.trainer
        remaining_steps = range(self.completed_steps, trainer.steps)
        with _translate_torch_errors(), closing(trainer.iter_batches(remaining_steps)) as batches:
            for step in remaining_steps:
                start_time = time.monotonic()
                self._pending_losses.append(
                    trainer.train_step(step, self._fetch_next_batch(batches, deferred))
                )
                trainer.training_seconds += time.monotonic() - start_time
                self.completed_steps += 1
                self._run_periodic_tasks(deferred)
                yield self.completed_steps
            self._check_finite()
            trainer.share_statistics()
            self._check_collapse()

    def finish(self) -> None:
        """Call after saving the model: it scores the dev sets, and raises a pending callback exception."""
        self._score_dev_sets()
        if self._callback_error:
            raise self._callback_error

    def _run_periodic_tasks(self, deferred: DeferredSignal) -> None:
        settings, step = self.trainer.settings, self.completed_steps
        dev_interval = settings.dev_every or math.ceil(self.trainer.steps / 10)
        is_dev_step = self._dev_scorer is not None and step % dev_interval == 0
        is_checkpoint_step = step % settings.checkpoint_every == 0
        if step < self.trainer.steps and (is_dev_step or is_checkpoint_step):
            self._save_checkpoint()
            if is_checkpoint_step and not any(processes.all_gather_int(deferred.signal_number)):
                self._check_collapse()
            if is_dev_step and not any(processes.all_gather_int(deferred.signal_number)):
                self._score_dev_sets()
        elif step % _LOG_INTERVAL == 0:
            self._log_metrics()

    def _check_collapse(self) -> None:
        if self._collapse_detector:
            self._collapse_detector(self.completed_steps, self.completed_steps == self.trainer.steps)

    def _score_dev_sets(self) -> None:
        """Log the dev scores. This changes no weight, and a failure does not stop the training."""
        if self._dev_scorer is None:
            return
        self.trainer.share_statistics()
        try:
            results = self._dev_scorer()
        except OtherRankError:
            pass
        except DgsegError as error:
            self._progress.alert(
                Message(f"Step {self.completed_steps} has no dev scores, and training continues. ", error)
            )
        else:
            metrics, summaries = {}, []
            for result in results:
                name, score = result["dataset"], get_primary_score(result)
                metrics[f"dev mIoU/{name}"] = result["miou"]
                if score.foreground:
                    metrics[f"dev object IoU/{name}"] = score.value
                    summaries.append(f"{name} {score.value:.1f} ({score.metric_name})")
                else:
                    summaries.append(f"{name} {score.value:.1f}")
            self._call_callbacks(metrics)
            self._progress.note(f"Step {self.completed_steps}: {', '.join(summaries)}")
        self.trainer.set_training_mode()

    def _call_callbacks(self, metrics: dict[str, float]) -> None:
        try:
            with processes.suspend_distributed():
                for callback in self._callbacks:
                    callback(
                        TrainingLog(self._member_index, self.completed_steps, self.trainer.steps, metrics)
                    )
        except BaseException as error:  # a callback may also raise to stop the training
            self._callback_error = self._callback_error or error

    def _fetch_next_batch(self, batches: Iterator[Batch], deferred: DeferredSignal) -> Batch:
        """Return the next batch. If any rank must stop, all save a checkpoint and raise instead."""
        batch, load_error = None, None
        try:
            with _translate_torch_errors():
                batch = None if deferred.signal_number or self._callback_error else next(batches)
        except DgsegError as error:
            load_error = error
        stop_codes = processes.all_gather_int(
            deferred.signal_number or (_ERROR_STOP_CODE if load_error or self._callback_error else 0)
        )
        if batch is not None and not any(stop_codes):
            return batch
        if self._checkpoint_path:
            if self.completed_steps > self._saved_step:
                self._save_checkpoint()
            self._progress.note(f"Saved after step {self.completed_steps}.")
        if max(stop_codes) > 0:
            raise_for_signal(max(stop_codes))
        if stop_codes.index(_ERROR_STOP_CODE) != processes.get_rank():
            raise OtherRankError
        hint = " Then run the same command again to resume." if self._checkpoint_path else ""
        raise self._callback_error or DgsegError(load_error, hint)

    def _save_checkpoint(self) -> None:
        self._check_finite()
        with processes.synchronize_errors():
            if self._checkpoint_path and processes.is_main_process():
                save_checkpoint(self._checkpoint_path, self.trainer, self.completed_steps)
        self._saved_step = self.completed_steps

    def _check_finite(self) -> None:
        """Raise if a pending loss or a weight is not finite, so that it never replaces a valid checkpoint."""
        self._log_metrics()
        tensors = self.trainer.network.state_dict().values()
        is_finite = torch.stack([tensor.isfinite().all() for tensor in tensors if tensor.is_floating_point()])
        if not all(processes.all_gather_int(int(is_finite.all()))):
            raise self._build_divergence_error("A weight", self.completed_steps)

    def _log_metrics(self) -> None:
        """Pass the means of the pending losses, the learning rates and the methods' curves to callbacks."""
        if not self._pending_losses:
            return
        stacked = torch.stack([loss.float() for losses in self._pending_losses for loss in losses.values()])
        values = iter(processes.total(stacked).tolist())
        history: dict[str, list[float]] = {}
        first_step = self.completed_steps - len(self._pending_losses) + 1
        for step, losses in enumerate(self._pending_losses, first_step):
            terms = {name: next(values) for name in losses}
            terms["total"] = sum(terms.values())
            if not math.isfinite(terms["total"]):
                raise self._build_divergence_error("The loss", step)
            for name, value in terms.items():
                history.setdefault(f"loss/{name}", []).append(value)
        self._pending_losses.clear()
        metrics = {name: sum(series) / len(series) for name, series in history.items()}
        metrics |= {f"lr/{group['name']}": group["lr"] for group in self.trainer.optimizer.param_groups}
        for method in self.trainer.methods:
            metrics |= {name: scalar.item() for name, scalar in method.curves().items()}
        self._call_callbacks(metrics)
        self._status = f"loss {metrics['loss/total']:.3f}"

    def _build_divergence_error(self, subject: str, step: int) -> DgsegError:
        """`step` counts from 1."""
        if not processes.is_main_process():
            return OtherRankError()
        batch_size = self.trainer.settings.batch_size
        positions = range((step - 1) * batch_size, step * batch_size)
        paths = dict.fromkeys(map(self.trainer.samples.get_image_path, positions))
        return DgsegError(
            f"{subject} is NaN or infinite at step {step} (batch: {format_list(paths, 32)}). Check these "
            "files, use ",
            format_option("precision", "fp32"),
            ", or start again with a lower 'optimizer.lr' and 'optimizer.head_lr'.",
        )


@contextmanager
def _translate_torch_errors() -> Iterator[None]:
    """Convert the PyTorch errors that a setting can fix into `DgsegError`s that name the setting."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if "Expected more than 1 value per channel" in str(error):
            raise DgsegError(
                "BatchNorm got a single value per channel. Raise 'batch_size' or 'augment.crop', or use ",
                format_overrides({"freeze_batch_norm": True}),
                ".",
            ) from None
        if is_out_of_memory(error):
            raise DgsegError(
                "Training ran out of memory. Raise 'accumulate', as in ",
                format_overrides({"accumulate": 2}),
                ", to split batches into micro-batches; or start a new run with a lower 'batch_size' or "
                "'augment.crop'.",
            ) from None
        if "DataLoader worker" in str(error) or "shared memory" in str(error):
            raise DgsegError(
                "A loader process died, probably because memory or /dev/shm is full. Lower 'workers', or "
                "raise the container's --shm-size."
            ) from None
        if isinstance(error, torch._dynamo.exc.TorchDynamoException):
            reason = str(error).partition("\n")[0]
            raise DgsegError(f"torch.compile failed ({reason}). Set 'compile' to false.") from None
        raise
