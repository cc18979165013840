"""Finding and composing conf/ and recipes/: the only code that composes."""
