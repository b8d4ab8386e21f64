"""Write the Python pipeline's results for the Kotlin tests: `python -m tools.write_vectors DIRECTORY`."""

import sys
from pathlib import Path

from .exported_models import write_exported_models
from .image_cases import write_processing_cases
from .synthetic_bundles import write_backends_bundle, write_self_check_cases

if __name__ == "__main__":
    for write in (
        write_processing_cases,
        write_backends_bundle,
        write_self_check_cases,
        write_exported_models,
    ):
        write(Path(sys.argv[1]))
