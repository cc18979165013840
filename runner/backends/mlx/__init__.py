"""Training in MLX.

The model, the task, the data and the schedule are built as for PyTorch. The model and its loss are then
translated, and MLX does all the arithmetic of a step.
"""
