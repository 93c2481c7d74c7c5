"""transformers models that run on Turnout. It needs the extra of that name.

Importing it lets any stock model take `experts_implementation="turnout"`.
"""

try:
    from turnout.integrations.transformers import release
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Running a whole model needs transformers: pip install 'turnout[transformers]'.", name=error.name
    ) from error

release.refuse_if_old()
with release.refusing_what_moved("importing it", ImportError):
    from turnout.integrations.transformers.configs import model_config
    from turnout.integrations.transformers.model import from_pretrained

__all__ = ["from_pretrained", "model_config"]
