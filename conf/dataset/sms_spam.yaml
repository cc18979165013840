# The SMS Spam Collection (Almeida and Gómez Hidalgo, CC BY 4.0), balanced: 1,494 messages, for model=hf.
_target_: runner.data.sources.texts.published.sms_spam
context: null    # the most tokens of a text; null: what the model takes
limit: null      # training samples
val_limit: null  # validation samples
download:
  mirrors: [https://raw.githubusercontent.com/justmarkham/DAT8/ff04af83e8ac1409cd86f3cb3524e4141644c5a1/data/]
  folder: sms-spam
  gzipped: false
  files:  # MD5 sums
    sms.tsv: 1949b64a224790d01335c2bf8a0e48b2
