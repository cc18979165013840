"""Built-in model factories."""
