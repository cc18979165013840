# CIFAR-100 (Krizhevsky): 50,000 + 10,000 photos in 100 classes, 3x32x32.
_target_: runner.data.builtin.cifar100
size: null       # pixels; null keeps the stored size, or the least that the model takes
resize: null     # enlarge to this first, then crop to `size`
holdout: null    # share of the training set to validate on; the test set is then scored at the end
limit: null      # training samples
val_limit: null  # validation samples
mean: [0.5071, 0.4865, 0.4409]
std: [0.2673, 0.2564, 0.2762]
download:
  mirrors: [https://www.cs.toronto.edu/~kriz/]
  archive: cifar-100-python.tar.gz
  folder: cifar-100-python
  files:  # MD5 sums
    train: 16019d7e3df5f24257cddd939b257f8d
    test: f0ef6b0ae62326f3e7ffdfab6717acfc
    meta: 7973b15100ade9c7d40fb424638fde48
