"""Well-known training scripts, made small, and each held against its plain PyTorch loop."""
