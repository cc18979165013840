# CIFAR-10 (Krizhevsky): 50,000 + 10,000 photos in 10 classes, 3x32x32.
_target_: runner.data.builtin.cifar10
size: null       # pixels; null keeps the stored size, or the least that the model takes
resize: null     # enlarge to this first, then crop to `size`
holdout: null    # share of the training set to validate on; the test set is then scored at the end
limit: null      # training samples
val_limit: null  # validation samples
mean: [0.4914, 0.4822, 0.4465]
std: [0.247, 0.2435, 0.2616]
download:
  mirrors: [https://www.cs.toronto.edu/~kriz/]
  archive: cifar-10-python.tar.gz
  folder: cifar-10-batches-py
  files:  # MD5 sums
    data_batch_1: c99cafc152244af753f735de768cd75f
    data_batch_2: d4bba439e000b95fd0a9bffe97cbabec
    data_batch_3: 54ebc095f3ab1f0389bbae665268c751
    data_batch_4: 634d18415352ddfa80567beed471001a
    data_batch_5: 482c414d41f54cd18b22e5b47cb7c3cb
    test_batch: 40351d587109b95175f43aff81a1287e
    batches.meta: 5ff9c542aee3614f3951f8cda6e48888
