# Your own text file, by character: dataset=text dataset.path=FILE.
_target_: runner.data.text.from_file
path: ???
task: text
context: 64      # characters per sample
val_share: 0.1   # the end of the text
limit: null      # training samples
val_limit: null  # validation samples
