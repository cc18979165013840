"""The built-in models, and building any model from its settings."""

# Importing them declares their traits.
from runner.models import cifar_resnet, gpt, hf, published, raschka_gpt2, small, zoo

__all__ = ["cifar_resnet", "gpt", "hf", "published", "raschka_gpt2", "small", "zoo"]
