"""`tune`: search.py picks each setting from the evidence so far, and probing.py runs it."""
