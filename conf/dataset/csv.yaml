# Your own images, listed with their labels: dataset=csv dataset.path=FILE.
_target_: runner.data.sources.image_table.read_csv
path: ???
image_dir: null     # where the paths start; null: the file's folder
image_column: null  # null: found by its heading
label_column: null
split_column: null
size: null       # pixels; null: the images' own, up to 224
resize: null     # decode to this, then crop to `size`
channels: 3      # 3, or 1 for grey
fit: crop        # how an image is made square: crop, pad, stretch
skip_unreadable: false
val_share: 0.2   # set aside from each class, where there is no validation set
split_seed: 0
holdout: null    # share of the training set to validate on; the test set is then scored at the end
limit: null      # training samples
val_limit: null  # validation samples
mean: null       # null: ImageNet's
std: null
