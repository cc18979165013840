# Your own texts, prompts or chats for model=hf, as JSON Lines: dataset=jsonl dataset.path=FILE.
_target_: runner.data.sources.texts.jsonl.read_jsonl
path: ???          # a file, or a folder with train, valid and test files
task: text
train_on: answers  # answers, last_answer, all
context: null      # the most tokens in a sample, and in a row; null: the longest sample's, up to 2048
pack: true         # fill each row with several samples; `batch` then counts rows
generations: 3     # validation prompts that the report answers, before and after training
val_share: 0.1
split_seed: 0
holdout: null    # share of the training set to validate on; the test set is then scored at the end
limit: null      # training samples
val_limit: null  # validation samples
