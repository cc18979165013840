"""The process that runs Keras. Its interpreter may have nothing but Keras, NumPy and a back end."""
