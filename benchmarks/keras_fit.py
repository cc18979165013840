"""The MLP of the m1_sigmoid_mlp recipe through Keras's own `fit`: the rival of a Keras trial's loop.

Run it as a file, with the Python that has TensorFlow: tf/bin/python benchmarks/keras_fit.py
"""

import statistics
import time

import keras
import numpy as np

SAMPLES, EPOCHS = 60_000, 6


def main() -> None:
    random = np.random.default_rng(0)
    inputs, labels = random.random((SAMPLES, 28, 28, 1), np.float32), random.integers(10, size=SAMPLES)
    hidden = [keras.layers.Dense(units, "sigmoid") for units in (256, 128)]
    model = keras.Sequential([keras.layers.Flatten(), *hidden, keras.layers.Dense(10)])
    model.compile(keras.optimizers.SGD(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    model.fit(inputs, labels, batch_size=128, epochs=EPOCHS, verbose=0, callbacks=[clock])
    print(f"{SAMPLES / statistics.median(np.diff(ends)):,.0f} samples/s, without the first epoch")


if __name__ == "__main__":
    main()
