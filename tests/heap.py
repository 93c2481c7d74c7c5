import contextlib
import gc


@contextlib.contextmanager
def kept_from_the_collector():
    """For imports and cases: millions of lasting objects, which each garbage collection would walk."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
