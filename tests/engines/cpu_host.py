"""A vLLM platform for a machine with no GPU.

PyPI's vLLM is built for CUDA. This is its own CPU platform, which here takes an attention back end as the
CUDA one does, with PyTorch in place of the few compiled operators that the engine cannot do without.
"""


def select():
    return "engines.cpu_platform.Platform"
