import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public photos are not beside the checkout, in ../shared/data")
    return directory


@pytest.fixture
def tumamba(tmp_path):
    """Runs the command in a subprocess, in an empty directory."""

    def run_command(*args, **options):
        command = [sys.executable, "-m", "tumamba", *map(str, args)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    return run_command


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
