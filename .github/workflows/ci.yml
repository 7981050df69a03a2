# Tests and a release binary on each system. `.ci/run` is the fuller check, which needs real models.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  CARGO_INCREMENTAL: "0"
  ORT_DISABLE_TELEMETRY: "1"
  RUSTUP_TOOLCHAIN: "1.95"

defaults:
  run:
    shell: bash

jobs:
  build:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux-x86_64, runner: ubuntu-24.04, binary: ganglion }
          - { name: macos-aarch64, runner: macos-15, binary: ganglion }
          - { name: windows-x86_64, runner: windows-2025, binary: ganglion.exe }
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      # In CI a test that lacks this library fails, where it would otherwise be skipped.
      - name: Install ONNX Runtime
        run: |
          python -m pip install --no-deps --target "$RUNNER_TEMP/onnx" -r .ci/onnx-requirements.txt
          shopt -s nullglob
          library=("$RUNNER_TEMP"/onnx/onnxruntime/capi/{libonnxruntime.*,onnxruntime.dll})
          echo "ORT_DYLIB_PATH=${library[0]}" >>"$GITHUB_ENV"
          echo "GANGLION_QNN_PATH=$RUNNER_TEMP/onnx/onnxruntime_qnn/libonnxruntime_providers_qnn.so" >>"$GITHUB_ENV"
      - name: Test
        run: cargo test --locked --workspace --no-fail-fast
      - name: Build
        run: cargo build --locked --release -p ganglion_cli
      # An artifact does not keep a file's permissions, and an archive does.
      - name: Try the binary, and archive it
        env:
          BINARY: ${{ matrix.binary }}
        run: |
          "target/release/$BINARY" run assets/tiny-granite.gguf -p Hello -n 8 --memory 256MiB --json
          tar -czf ganglion.tar.gz LICENSE-APACHE LICENSE-MIT -C target/release "$BINARY"
      - uses: actions/upload-artifact@v7
        with:
          name: ganglion-${{ matrix.name }}
          path: ganglion.tar.gz
          if-no-files-found: error
