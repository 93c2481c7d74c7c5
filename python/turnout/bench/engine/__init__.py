"""Whole models inside an engine, with and without Turnout.

`worker` and `extension` import vLLM, and `sglang_worker` imports SGLang. The rest imports neither.
"""
