# Your own CSV, TSV, Parquet or Excel table: model=mlp dataset=table dataset.path=FILE dataset.target=COLUMN.
_target_: runner.data.sources.tables.source.read_table
path: ???
target: null        # the column to predict, or a list of them
text: null          # for model=hf: the column of text to learn from, or a pair of them
context: null       # the most tokens of a text; null: what the model takes
ignore: null        # columns to leave out
categories: null    # columns of numbers that are only codes
group: null         # rows that agree in this column stay on one side of the split
time: null          # the latest rows by this column are validated on
split_column: null  # says train, val or test
sheet: null         # of a workbook; null: the first that has the target
missing: null       # cells that stand for a missing value; null: NA, ? and the like
decimal: null       # point, comma; null: the file shows it
dates: null         # day_first, month_first; null: the file shows it
max_categories: 100 # of a column; the rarer ones share an input
val_share: 0.2
split_seed: 0
holdout: null    # share of the training set to validate on; the test set is then scored at the end
limit: null      # training samples
val_limit: null  # validation samples
