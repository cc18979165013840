"""Turning a training step into an ExecuTorch program. The only ExecuTorch import."""
