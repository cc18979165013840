"""plotly.js, packed for the page."""

import base64
import gzip
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def packed_plotly() -> str | None:
    """The installed package's script as gzip in base 64, less than half its size. None without plotly."""
    package = find_spec("plotly")  # Only its file is needed, so it is not imported.
    if package is None or package.origin is None:
        return None
    script = Path(package.origin).with_name("package_data") / "plotly.min.js"
    return base64.b64encode(gzip.compress(script.read_bytes(), compresslevel=4, mtime=0)).decode()
