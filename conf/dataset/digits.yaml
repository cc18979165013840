# scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI), enlarged to 3x32x32. No download.
_target_: runner.data.builtin.digits
size: null       # pixels; null keeps the stored size, or the least that the model takes
resize: null     # enlarge to this first, then crop to `size`
holdout: null    # share of the training set to validate on; the test set is then scored at the end
limit: null      # training samples
val_limit: null  # validation samples
mean: [0.305]
std: [0.315]
