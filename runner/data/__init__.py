"""Datasets: `sources` reads files without torch, and `loaders` turns samples into batches."""
