"""`tumamba train`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

INIT_HELP = "imagenet (the default), random, or, to fine-tune, bundled or a checkpoint's path."
RECIPE_HELP = "default, finetune (the default when fine-tuning), or a paper's: tumamba, papu-tonseg."


def train(
    data: Annotated[list[Path], typer.Argument(help="Data sets, and directories of photos with no tongue.")],
    out: Annotated[Path, Option(help="The run directory. The model is its best.safetensors.")],
    arch: Annotated[
        str | None,
        Option(help="tumamba-mobile (the default), tumamba, papu-tonseg, unet, segformer, lraspp."),
    ] = None,
    size: Annotated[int | None, Option(help="The input's side in pixels, a multiple of 32.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Default: the recipe's length.")] = None,
    init: Annotated[str | None, Option(help=INIT_HELP)] = None,
    recipe: Annotated[str | None, Option(help=RECIPE_HELP)] = None,
    val: Annotated[list[Path] | None, Option(help="Validate on this set, not on a part of DATA.")] = None,
    batch: Annotated[int | None, Option(min=1, help="Photos per step, over all processes.")] = None,
    lr: Annotated[float | None, Option(min=0, help="The peak learning rate.")] = None,
    seed: Annotated[int | None, Option(min=0, max=2**32 - 1)] = None,
    switches: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A model switch, such as mamba=false.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Resume the run in --out.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
) -> None:
    """Train or fine-tune a tongue model on photos and their masks."""
    import shlex
    from contextlib import ExitStack

    from ..models.cost import count_cost
    from ..runtimes.datasets import audit
    from ..runtimes.errors import TumambaError
    from ..runtimes.utils.locking import lock_directory
    from ..train.loop import MIN_FINETUNING_GAIN, create_accelerator, train_network
    from ..train.options import TrainingOptions
    from ..train.run_directory import BEST, RunDirectory
    from ..train.split import split_datasets

    if resume and overwrite:
        raise TumambaError("--resume and --overwrite are mutually exclusive. Pass one of them.")
    run, accelerator = RunDirectory(out), create_accelerator()
    with ExitStack() as stack:
        stack.callback(accelerator.state.destroy_process_group)
        if accelerator.is_main_process:  # the only one that writes
            stack.enter_context(lock_directory(out))
            run.remove_partial_files()
        if not (resume or overwrite) and (files := run.list_files()):
            raise TumambaError(
                f"{out} contains a previous run ({files[0].name}). "
                f"Pass --resume, --overwrite or another --out."
            )
        saved = run.read_settings() if resume else None
        options = TrainingOptions(arch, size, tuple(switches or ()), init, recipe, epochs, batch, lr, seed)
        config, settings = options.resolve_settings(saved)
        split = split_datasets(data, val or [], settings.test_share)

        log = accelerator.print
        log(*audit(split.train, split.val + split.test), sep="\n")
        with accelerator.local_main_process_first():  # one process downloads
            net, initialization = options.build_network(config, settings.seed, resume=saved is not None)
        log(
            f"Training on {len(split.train)} photos and validating on {len(split.val)}; "
            f"{len(split.test)} test photos are set aside"
        )
        log(
            f"{config.arch}: {count_cost(net)}; recipe {settings.name}, "
            f"on {accelerator.num_processes} x {accelerator.device.type}",
            flush=True,
        )
        result = train_network(net, split, settings, run, initialization, accelerator)
        if accelerator.is_main_process:
            best, initial = result.best_scores, result.initial_scores
            log(f"Best: val mIoU {best['val_miou']:.2f} at epoch {best['epoch']}, in {run / BEST}")
            if initial:
                outcome = (
                    f"; no epoch gained {MIN_FINETUNING_GAIN}, so the initial weights were kept"
                    if best is initial
                    else ""
                )
                log(
                    f"Fine-tuning: val mIoU {initial['val_miou']:.2f} before, "
                    f"{best['val_miou']:.2f} after{outcome}"
                )
            log(f"Next: tumamba export {shlex.quote(str(run / BEST))}")
