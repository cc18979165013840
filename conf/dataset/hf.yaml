# A Hugging Face dataset of table rows or of images, from the Hub or a folder: dataset=hf dataset.repo=NAME.
_target_: runner.data.sources.tables.hub.read_hub
repo: ???
subset: null        # what the Hub also calls a config
revision: null      # a branch, a tag or a commit
splits: null        # such as {train:small,val:dev}; null: by their names
target: null        # null: the one column of class labels
text: null          # this and the next nine are as in dataset=table
context: null
ignore: null
categories: null
group: null
time: null
missing: null
decimal: null
dates: null
max_categories: 100
image_column: null  # null: the one column of images, if there is one
channels: 3         # this and the next two are as in dataset=folder
fit: crop
skip_unreadable: false
val_share: 0.2
split_seed: 0
