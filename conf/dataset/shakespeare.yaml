# Tiny Shakespeare (collected by Karpathy): 1.1 million characters of 65 kinds.
_target_: runner.data.text.downloaded
task: text
context: 64      # characters per sample
val_share: 0.1   # the end of the text
limit: null      # training samples
val_limit: null  # validation samples
download:
  mirrors: [https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/]
  folder: tinyshakespeare
  gzipped: false
  files:  # MD5 sums
    input.txt: 6fb458f1232090904fb40fe944165e91
