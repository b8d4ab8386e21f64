"""Write new results and the report into a bundle, under its lock."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from ..bundle.manifest import read_manifest
from ..errors import TumambaError
from ..utils.locking import DirectoryLockedError, lock_directory
from .report.render import write_report
from .results import Results
from .store import filter_results, save_results


def publish_results(
    bundle: Path, results: Results, photos: Sequence[Path], log: Callable[[str], None]
) -> None:
    """Merge results into a bundle's bench.json and refresh its report.

    This waits for a command that holds the bundle's lock, since failing would discard the measurements. A
    read-only bundle, which is common on a device, is logged and is not an error.

    Args:
        bundle: The bundle directory.
        results: The new results.
        photos: Photos to overlay in the report.
        log: Receives messages for the user.
    """
    hint = "Save the output of `tumamba bench --json`, and merge it elsewhere."
    with ExitStack() as stack:
        try:
            try:
                stack.enter_context(lock_directory(bundle))
            except DirectoryLockedError:
                log(f"Waiting for another tumamba command to finish with {bundle}")
                stack.enter_context(lock_directory(bundle, timeout_s=-1))
        except TumambaError as error:
            log(f"The report was not refreshed. {error} {hint}")
            return
        if count := len(results.rows) - len(filter_results(results, read_manifest(bundle)).rows):
            log(f"{count} rows are of files that are not in this bundle, and stay out of its report.")
        try:
            save_results(bundle, results)
            log(f"Report: {write_report(bundle, photos)}")
        except OSError as error:
            log(f"The report was not refreshed ({error}). {hint}")
