"""The command line: a small module per command, and the terminal output."""
