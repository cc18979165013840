"""Keras models as users write them.

Only the worker imports this. Its Python lacks what `tests.support` imports, so the file cannot be there.
"""

import os
import signal

import keras


def dense(input_shape, num_classes, activation=None):
    layers = [keras.layers.Flatten(), keras.layers.Dense(num_classes, activation)]
    return keras.Sequential([keras.Input(input_shape), *layers])


def not_a_model():
    return object()


def broken():
    return 1 / 0


def fatal():
    os.kill(os.getpid(), signal.SIGKILL)
