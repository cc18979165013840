"""Texts for a Hugging Face model: reading them, and turning them into its tokens."""
