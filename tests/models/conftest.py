import functools

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """saved(family, **config) -> (the folder that transformers saved, its model). Do not change either."""
    from models.support import make_model

    @functools.cache
    def save(family, **overrides):
        model, folder = make_model(family, **overrides), tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        return folder, model

    return save
