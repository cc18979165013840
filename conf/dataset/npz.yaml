# Your own NumPy arrays of images or features: dataset=npz dataset.path=FILE.
_target_: runner.data.sources.arrays.read_npz
path: ???
inputs_key: null  # null: found by its name
labels_key: null
images: null     # whether the samples are images; null: their shape decides
size: null       # pixels; null keeps the stored size, or the least that the model takes
resize: null     # enlarge to this first, then crop to `size`
val_share: 0.2   # set aside from each class, where there is no validation set
split_seed: 0
holdout: null    # share of the training set to validate on; the test set is then scored at the end
limit: null      # training samples
val_limit: null  # validation samples
mean: null       # null: ImageNet's for bytes; other numbers stay as they are
std: null
