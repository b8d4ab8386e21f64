# Runs the README's commands and the kernel library on the platforms that .ci/run does not cover.
name: Platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  readme:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Install and export
        run: bash .github/run_readme_command 'tumamba export'
      - name: Predict
        run: |
          PYTHONPATH=tests/helpers python -c "from drawn_photos import draw_photo; draw_photo()[0].save('selfie.jpg')"
          bash .github/run_readme_command 'tumamba predict'
      - name: Check that the fused kernel loads, and benchmark
        run: |
          python -c "from tumamba.runtimes.kernels.self_check import find_kernel_problem as f; assert not f(), f()"
          tumamba doctor
          tumamba bench bundle
      - name: Install the extras that this platform has, and export every installed target
        run: |
          pip install -e '.[dev,litert,coreml]'
          tumamba export --precision fp32,fp16 --out "$RUNNER_TEMP/bundle"
          tumamba bench "$RUNNER_TEMP/bundle"
      - name: Check that Core ML ran natively
        if: runner.os == 'macOS'
        run: |
          jq -e '[.artifacts[] | select(.target == "coreml") | .verification.method] | unique == ["run natively"]' \
            "$RUNNER_TEMP/bundle/manifest.json"
      - name: Export from cmd.exe
        if: runner.os == 'Windows'
        shell: cmd
        run: tumamba export --out "%RUNNER_TEMP%\cmd bundle"
      - name: Test the kernel library
        if: ${{ !cancelled() }}
        run: pytest -m '' tests/scan/kernels
      - name: Run the README's tests
        if: ${{ !cancelled() }}
        run: bash .github/run_readme_command pytest
