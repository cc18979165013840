# The next token at every position of a text.
_target_: runner.tasks.language_model.LanguageModel
