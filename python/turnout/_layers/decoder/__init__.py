"""A pre-norm decoder over paged caches, as a chain of Turnout's kernels. See docs/internals/step-loop.md."""
