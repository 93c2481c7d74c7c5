"""The public operations, one module for each. They are for inference: no gradient flows through them."""
