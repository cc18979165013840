"""Where the arithmetic happens: a package per framework, whose backend.py defines a `Backend`."""
