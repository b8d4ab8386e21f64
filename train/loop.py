"""The training loop."""

import copy
import math
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

import torch
from accelerate import Accelerator
from rich.console import Console
from rich.progress import Progress

from ..models import TongueNet
from ..models.checkpoint import save_checkpoint
from ..runtimes.datasets import Sample
from ..runtimes.errors import TumambaError
from ..runtimes.images.contact_sheet import draw_outlines
from ..runtimes.splits import SampleSplit
from ..runtimes.utils.process import disable_malloc_trim
from .batches import Batches
from .cache import PhotoCache
from .curves import draw_curves
from .loading import prefetch_batches
from .recipes import Recipe
from .run_directory import AUGMENTED, BEST, CURVES, LAST, OVERLAYS, STATE, RunDirectory
from .split import compute_digests
from .trainer import Trainer
from .validation import Overlay, generate_hard_images, validate_network

Scores = dict[str, float]
Initialization = Literal["random", "encoder", "checkpoint", "resume"]
"""Where a network's weights come from: nowhere, a pretrained encoder, a trained model, or the run's state."""

CACHE_SCALE = 2
"""Photos are cached at this multiple of the input size, which allows zooming in."""
MAX_VALIDATIONS = 20
MIN_FINETUNING_GAIN = 0.5
"""In mIoU. On a few validation photos, a smaller gain is not evidence that the model improved."""


@dataclass
class TrainingResult:
    history: list[Scores] = field(default_factory=list)
    """One row for each validation."""
    initial_scores: Scores | None = None
    """The validation of the checkpoint that was fine-tuned, as epoch 0."""

    @property
    def best_scores(self) -> Scores:
        """The row of the `best` checkpoint: the latest with the highest score, or the initial model's."""
        best, initial = max(reversed(self.history), key=_compute_selection_score), self.initial_scores
        if (
            initial
            and _compute_selection_score(best) < _compute_selection_score(initial) + MIN_FINETUNING_GAIN
        ):
            return initial
        return best


def _compute_selection_score(row: Scores) -> float:
    return (row["val_miou"] + row.get("hard_miou", row["val_miou"])) / 2


def create_accelerator() -> Accelerator:
    """Use one GPU in mixed precision, or the CPU; under torchrun or `accelerate launch`, one of several."""
    if torch.cuda.is_available():
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return Accelerator(mixed_precision="bf16" if has_bf16 else "fp16")
    disable_malloc_trim()  # saves a fifth of a step
    return Accelerator(cpu=True)


def train_network(
    net: TongueNet,
    split: SampleSplit,
    recipe: Recipe,
    run: RunDirectory,
    initialization: Initialization,
    accelerator: Accelerator | None = None,
    mild_repeats: Sequence[Sample] = (),
) -> TrainingResult:
    """Train a network, validate it at intervals, and write the run's files.

    Args:
        net: The network to train.
        split: The photos. `split.test` is not read.
        recipe: The hyperparameters.
        run: The output. Unless resuming, a previous run there is replaced at the first validation.
        initialization: The origin of `net`'s weights. A checkpoint is itself a candidate for `best`.
        accelerator: By default, that of `create_accelerator`.
        mild_repeats: Photos of `split.train` that each epoch shows again, with mild augmentation.

    Returns:
        The validation scores.
    """
    accelerator = accelerator or create_accelerator()
    run.path.mkdir(parents=True, exist_ok=True)
    # A trained model without digests has seen unknown photos, and a partial list would call those held out.
    if initialization != "checkpoint" or net.training_digests:
        digests = compute_digests(split.train + split.val).values()
        net.training_digests = sorted({*net.training_digests, *digests})
    cache_options = (CACHE_SCALE * net.config.size, run.path, torch.get_num_threads())
    with (
        closing(PhotoCache([*split.train, *mild_repeats], *cache_options)) as train_photos,
        closing(PhotoCache(split.val, *cache_options)) as val_photos,
    ):
        if not train_photos.positive_indices:
            raise TumambaError("No training mask contains a tongue. Add photos with their masks.")
        trainer = Trainer(net, recipe, accelerator, pretrained=initialization != "random")
        batches = Batches(
            train_photos,
            net.config,
            recipe,
            accelerator.process_index,
            accelerator.num_processes,
            len(mild_repeats),
        )
        loop = _TrainingLoop(trainer, batches, val_photos, split, run)
        if initialization == "resume":
            loop.restore_state()
        elif accelerator.is_main_process:
            loop.start_run(is_finetuning=initialization == "checkpoint")
        loop.run_steps()
        return loop.result


class _TrainingLoop:
    def __init__(
        self, trainer: Trainer, batches: Batches, val: PhotoCache, split: SampleSplit, run: RunDirectory
    ) -> None:
        self.trainer, self.batches, self.val, self.split, self.run = trainer, batches, val, split, run
        self.is_main = trainer.accelerator.is_main_process
        self.console = Console(quiet=not self.is_main, markup=False, highlight=False, soft_wrap=True)
        self.checksums = [batches.photos.checksum, val.checksum]
        self.result = TrainingResult()
        self.initial_candidate: tuple[TongueNet, list[Overlay]] | None = None
        self.has_previous_run = False

    def start_run(self, is_finetuning: bool) -> None:
        if is_finetuning:
            scores, overlays = self._validate_average()
            self.result.initial_scores = {"step": 0, "epoch": 0, **scores}
            self.initial_candidate = copy.deepcopy(self.trainer.average.net), overlays
            self.console.print(f"before fine-tuning  {_format_scores(scores)}")
        self.has_previous_run = bool(self.run.list_files())
        if not self.has_previous_run:
            self._save_state()
            self._write_initial_files()

    def restore_state(self) -> None:
        fields = self.trainer.load_state(self.run / STATE)
        if fields["checksums"] != self.checksums:
            raise TumambaError(
                f"Cannot resume: the photos or masks differ from those that {self.run.path} started with. "
                f"Provide the same data, or start a new run from {self.run / LAST}."
            )
        self.result = TrainingResult(fields["history"], fields.get("initial_scores"))
        average = self.trainer.average.net
        average.training_digests = fields.get("training_digests", [])
        if self.is_main and not self.trainer.step:  # the first files may be missing
            if self.result.initial_scores:
                self.initial_candidate = average, self._validate_average()[1]
            self._write_initial_files()

    def run_steps(self) -> None:
        trainer, step_count, steps_per_epoch = (
            self.trainer,
            self.batches.step_count,
            self.batches.steps_per_epoch,
        )
        interval = steps_per_epoch * math.ceil(step_count / steps_per_epoch / MAX_VALIDATIONS)
        batches = prefetch_batches(self.batches, range(trainer.step, step_count), trainer.accelerator)
        losses, start_time = [], time.perf_counter()
        with Progress(console=self.console, transient=True, disable=not self.console.is_terminal) as progress:
            for batch in progress.track(batches, step_count, trainer.step, description="Training"):
                losses.append(trainer.train_step(batch, step_count))
                should_validate = trainer.step % interval == 0 or trainer.step == step_count
                if not math.isfinite(losses[-1]) or (should_validate and not trainer.has_finite_weights()):
                    kept = f"{self.run / BEST} is unaffected. " if (self.run / BEST).exists() else ""
                    raise TumambaError(
                        f"The loss became NaN at step {trainer.step}. {kept}"
                        f"Train again with a learning rate below {trainer.recipe.rate:g}."
                    )
                if should_validate:
                    if self.is_main:
                        throughput = (
                            len(losses) * self.batches.batch_size / (time.perf_counter() - start_time)
                        )
                        self._record_validation(sum(losses) / len(losses), throughput)
                    trainer.accelerator.wait_for_everyone()
                    losses, start_time = [], time.perf_counter()

    def _validate_average(self) -> tuple[Scores, list[Overlay]]:
        net, recipe, batch_size = self.trainer.average.net, self.trainer.recipe, len(self.batches.shard)
        miou, overlays = validate_network(
            net, (self.val[index] for index in range(len(self.val))), batch_size
        )
        scores = {"val_miou": miou}
        if recipe.augmentation == "wild" and recipe.wild_share > 0.5 and not recipe.distillation_weight:
            scores["hard_miou"] = validate_network(
                net, generate_hard_images(self.val, net.config), batch_size
            )[0]
        return scores, overlays

    def _record_validation(self, loss: float, photos_per_second: float) -> None:
        run, step, net = self.run, self.trainer.step, self.trainer.average.net
        scores, overlays = self._validate_average()
        row = {"step": step, "epoch": math.ceil(step / self.batches.steps_per_epoch), "loss": loss, **scores}
        self.result.history.append(row)
        if self.has_previous_run:
            # Its state must not resume among this run's files. Its checkpoints are replaced, never deleted.
            (run / STATE).unlink(missing_ok=True)
            self._write_initial_files()
            self.has_previous_run = False
        if self.result.best_scores is row:
            self._save_best(net, overlays)
        save_checkpoint(net, run / LAST)
        run.write_history(self.result.history)
        draw_curves(run / CURVES, self.result.history)
        self._save_state()  # last, so that a run killed before this line writes all of the above again
        self.console.print(
            f"epoch {row['epoch']}  step {step}/{self.batches.step_count}  loss {loss:.4f}  "
            f"{_format_scores(scores)}  {photos_per_second:.0f} photos/s"
        )

    def _write_initial_files(self) -> None:
        if self.initial_candidate:
            self._save_best(*self.initial_candidate)
            self.initial_candidate = None
        images, labels = (x.permute(0, 2, 3, 1).numpy() for x in self.batches[0][:2])
        draw_outlines(self.run / AUGMENTED, list(zip(images, labels[..., 0] > 127, strict=True)))
        self.run.write_split(self.split.train, self.split.val)

    def _save_best(self, net: TongueNet, overlays: list[Overlay]) -> None:
        save_checkpoint(net, self.run / BEST)
        draw_outlines(self.run / OVERLAYS, overlays)

    def _save_state(self) -> None:
        self.trainer.save_state(
            self.run / STATE,
            history=self.result.history,
            initial_scores=self.result.initial_scores,
            training_digests=self.trainer.average.net.training_digests,
            checksums=self.checksums,
        )


def _format_scores(scores: Scores) -> str:
    hard = f"  hard {scores['hard_miou']:.2f}" if "hard_miou" in scores else ""
    return f"val mIoU {scores['val_miou']:.2f}{hard}"
