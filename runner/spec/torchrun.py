"""What torchrun tells the processes that it starts."""

import os


def world_size() -> int | None:
    """The number of ranks if torchrun started several; otherwise None."""
    size = int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    return size if size > 1 else None


def is_follower() -> bool:
    """Whether torchrun started this process with a rank other than 0."""
    return world_size() is not None and os.environ["RANK"] != "0"
