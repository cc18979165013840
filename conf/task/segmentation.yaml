# One class for each pixel.
_target_: runner.tasks.segmentation.Segmentation
aux_weight: 0.5  # of an auxiliary head's loss, if the model has one
