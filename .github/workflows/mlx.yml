# The MLX backend on Metal. A virtual Mac shows whether results are right, not speed.
name: MLX

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    # Other projects' tests of MLX's precision have failed on the macos-26 image.
    runs-on: macos-15
    timeout-minutes: 60
    env:
      # The virtual Mac's GPU runs out at about 1 GB, so MPS must not reserve its usual heaps of 1 GiB.
      PYTORCH_MPS_LOW_WATERMARK_RATIO: "0.000001"
      # A missing package then fails a test instead of skipping it.
      RUNNER_CI: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install -e ".[test,hf,mlx]" mlx-lm
      - name: Compute something on the GPU, which can look available and still fail
        run: python -c "import mlx.core as mx; mx.set_default_device(mx.gpu); assert mx.ones(8).sum().item() == 8"
      - run: python -m pytest -q -m "not long" -k "not actionlint" tests/backends/mlx
      - run: python -m runner doctor framework=mlx device=mps model=cifar_resnet batch=8 precision=fp32,bf16,fp16
