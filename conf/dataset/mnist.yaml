# MNIST (LeCun, Cortes and Burges): 60,000 + 10,000 digits, 1x28x28.
_target_: runner.data.builtin.idx
size: null       # pixels; null keeps the stored size, or the least that the model takes
resize: null     # enlarge to this first, then crop to `size`
holdout: null    # share of the training set to validate on; the test set is then scored at the end
limit: null      # training samples
val_limit: null  # validation samples
mean: [0.1307]
std: [0.3081]
download:
  mirrors: [https://ossci-datasets.s3.amazonaws.com/mnist/]
  folder: MNIST/raw
  files:  # MD5 sums, unzipped
    train-images-idx3-ubyte: 6bbc9ace898e44ae57da46a324031adb
    train-labels-idx1-ubyte: a25bea736e30d166cdddb491f175f624
    t10k-images-idx3-ubyte: 2646ac647ad5339dbf082846283269ea
    t10k-labels-idx1-ubyte: 27ae3e4e09519cfbb04c329615203637
