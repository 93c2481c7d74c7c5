"""config.json and safetensors to layers."""

from turnout.checkpoint.loader import load_layer

__all__ = ["load_layer"]
