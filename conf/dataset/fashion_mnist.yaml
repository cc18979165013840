# Fashion-MNIST (Xiao, Rasul and Vollgraf): 60,000 + 10,000 articles of clothing, 1x28x28.
_target_: runner.data.builtin.idx
size: null       # pixels; null keeps the stored size, or the least that the model takes
resize: null     # enlarge to this first, then crop to `size`
holdout: null    # share of the training set to validate on; the test set is then scored at the end
limit: null      # training samples
val_limit: null  # validation samples
mean: [0.286]
std: [0.353]
names: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
download:
  mirrors: [http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/]
  folder: FashionMNIST/raw
  files:  # MD5 sums, unzipped
    train-images-idx3-ubyte: f4a8712d7a061bf5bd6d2ca38dc4d50a
    train-labels-idx1-ubyte: 9018921c3c673c538a1fc5bad174d6f9
    t10k-images-idx3-ubyte: 8181f5470baa50b63fa0f6fddb340f0a
    t10k-labels-idx1-ubyte: 15d484375f8d13e6eb1aabb0c3f46965
