# The STS Benchmark (Cer et al., 2017): 7,249 pairs of sentences, scored by likeness, for model=hf.
# The scores are CC BY-SA 4.0. Some sentences fall under Microsoft Research's terms: see the mirror's LICENSE.
_target_: runner.data.sources.texts.published.stsb
context: null    # the most tokens of a pair; null: what the model takes
limit: null      # training samples
val_limit: null  # validation samples
download:
  mirrors: [https://raw.githubusercontent.com/PhilipMay/stsb-multi-mt/30de0dec4ee199b7f42351d3f1a0b19592955385/data/]
  folder: stsb
  gzipped: false
  files:  # MD5 sums
    stsb-en-train.csv: 21b3565f0d2d44475464fda8dc4b593e
    stsb-en-dev.csv: 479c8c6b47814847bab462bf75decfe3
