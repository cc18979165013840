"""Downloading, checking, decoding and caching data files. The parent uses it too, so it imports no torch."""
