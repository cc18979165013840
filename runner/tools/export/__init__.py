"""Turns a training step into an ExecuTorch program. No other package imports ExecuTorch."""
