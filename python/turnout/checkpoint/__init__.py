"""config.json and safetensors to layers."""

from turnout.checkpoint.attention import load_attention
from turnout.checkpoint.loader import load_layer

__all__ = ["load_attention", "load_layer"]
