"""Messages between a trial and its Keras worker, whose versions of Python and NumPy may differ."""

import pickle
from typing import IO, Any


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # NumPy's own pickles name modules that other versions lack.
        if type(value).__name__ == "ndarray":
            return _array, (value.dtype.str, value.shape, value.tobytes())
        return NotImplemented


def _array(dtype: str, shape: tuple[int, ...], content: bytes) -> Any:
    import numpy as np  # Imported here, so that a Python without NumPy can still report what it lacks.

    return np.frombuffer(content, dtype).reshape(shape).copy()


def send(pipe: IO[bytes], message: object) -> None:
    _Pickler(pipe, protocol=4).dump(message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """Raises EOFError once the other side has gone."""
    try:
        return pickle.load(pipe)
    except pickle.UnpicklingError:  # The message was cut off.
        raise EOFError from None
