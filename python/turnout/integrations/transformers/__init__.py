"""transformers models whose MoE blocks and attention run on Turnout. It needs the extra of that name."""

try:
    from turnout.integrations.transformers import release
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Running a whole model needs transformers: pip install 'turnout[transformers]'.", name=error.name
    ) from error

release.refuse_if_old()
with release.refusing_what_moved("importing it", ImportError):
    from turnout.integrations.transformers.model import from_pretrained, model_config

__all__ = ["from_pretrained", "model_config"]
