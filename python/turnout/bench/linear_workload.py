"""The matrices of served models' linear layers, by name."""

import dataclasses
import re

from turnout._weights.joining import MAX_ROWS

# That of a Weight.
_MAX_COLUMNS = 2**17


@dataclasses.dataclass(frozen=True)
class Matrix:
    rows: int
    columns: int
    format: str = "dense"


# With MLA, "qkv" makes the latent and the queries, or the queries' own latent, which "q" then expands.
MATRICES = {
    "linear-gpt-oss-qkv": Matrix(5120, 2880),
    "linear-gpt-oss-out": Matrix(2880, 4096),
    "linear-gpt-oss-router": Matrix(128, 2880),
    "linear-gpt-oss-head": Matrix(201088, 2880),
    "linear-qwen3-30b-qkv": Matrix(5120, 2048),
    "linear-qwen3-30b-out": Matrix(2048, 4096),
    "linear-qwen3-30b-head": Matrix(151936, 2048),
    "linear-deepseek-v2-lite-qkv": Matrix(3648, 2048),
    "linear-deepseek-v2-lite-out": Matrix(2048, 2048),
    "linear-deepseek-v2-lite-head": Matrix(102400, 2048),
    "linear-deepseek-v3-tp8-qkv": Matrix(2112, 7168, "fp8"),
    "linear-deepseek-v3-tp8-q": Matrix(3072, 1536, "fp8"),
    "linear-deepseek-v3-tp8-out": Matrix(7168, 2048, "fp8"),
    "linear-deepseek-v3-tp8-head": Matrix(16160, 7168),
    "linear-glm-5-tp8-qkv": Matrix(2624, 6144, "fp8"),
    "linear-glm-5-tp8-q": Matrix(2048, 2048, "fp8"),
    "linear-glm-5-tp8-out": Matrix(6144, 2048, "fp8"),
    "linear-glm-5-tp8-head": Matrix(19360, 6144),
    "linear-20mb-dense": Matrix(2560, 4096),
    "linear-20mb-fp8": Matrix(5120, 4096, "fp8"),
    "linear-20mb-mxfp4": Matrix(9216, 4096, "mxfp4"),
    "linear-20mb-nvfp4": Matrix(8704, 4096, "nvfp4"),
    "linear-20mb-int4": Matrix(9728, 4096, "int4"),
}


def matrices_named(name: str) -> dict[str, Matrix]:
    """Those whose names begin with these words. "linear-NxK" is a matrix of that size."""
    if not (sizes := re.fullmatch(r"linear-([0-9]{1,18})x([0-9]{1,18})", name)):
        return {each: matrix for each, matrix in MATRICES.items() if f"{each}-".startswith(f"{name}-")}
    rows, columns = map(int, sizes.groups())
    if not (0 < rows <= MAX_ROWS and 0 < columns <= _MAX_COLUMNS and columns % 32 == 0):
        raise ValueError(
            f"LAYER is {name!r}; expected linear-NxK with N from 1 to {MAX_ROWS}, and K a multiple of 32 "
            f"up to {_MAX_COLUMNS}."
        )
    return {name: Matrix(rows, columns)}
