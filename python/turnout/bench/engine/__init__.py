"""Whole models inside vLLM, with and without Turnout. Only `worker` and `extension` import vLLM."""
