"""transformers models whose MoE blocks and attention run on Turnout. It needs the extra of that name."""

try:
    import transformers as _transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Running a whole model needs transformers: pip install 'turnout[transformers]'.", name=error.name
    ) from error

from turnout.integrations.transformers.model import from_pretrained, model_config

__all__ = ["from_pretrained", "model_config"]
