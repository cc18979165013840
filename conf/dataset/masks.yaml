# Your own images, each with a mask of its pixels' classes: dataset=masks dataset.path=FOLDER.
_target_: runner.data.sources.masks.read_masks
path: ???
size: null       # pixels; null: the images' own, up to 224
channels: 3      # 3, or 1 for grey
fit: stretch     # how an image is made square: stretch, pad
names: null      # of the classes; null: the lines of classes.txt, else the masks' values
ignore_value: auto  # pixels that do not count; auto: 255, if it stands beside class numbers
threshold: null  # for two classes in JPEG or smoothed masks: the lowest grey value of the second
image_folder: null  # the name of the images' folder, if it is an unusual one
mask_folder: null
skip_unpaired: false
val_share: 0.2   # set aside, where there is no validation set
split_seed: 0
holdout: null    # share of the training set to validate on; the test set is then scored at the end
limit: null      # training samples
val_limit: null  # validation samples
mean: null       # null: ImageNet's
std: null
