import contextlib

import pytest


@pytest.fixture
def scripted():
    """scripted(what the model writes, how the chat template ends, **options of `serving`) -> a site."""
    from serve.support import PLAIN, ScriptedEngine, byte_tokenizer, serving

    with contextlib.ExitStack() as stack:

        def start(script="fine", ending="", tokenizer=None, **options):
            tokenizer = tokenizer or byte_tokenizer(PLAIN + ending)
            return stack.enter_context(serving(ScriptedEngine(tokenizer, script), tokenizer, **options))

        yield start
