"""Tables of numbers, categories and dates. `source` prepares one for training, `encoding` for prediction."""
