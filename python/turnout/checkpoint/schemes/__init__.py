"""Each library's `quantization_config`, read into the encodings that a module may have.

What a reader does not know, it refuses by name. Lists of unquantised modules need no reading: a module whose
weight is a plain float tensor is dense.
"""

import dataclasses
from collections.abc import Callable

from turnout.checkpoint.files import Files
from turnout.checkpoint.schemes.common import KV_KEYS, Encodings
from turnout.checkpoint.schemes.compressed import read_compressed_tensors
from turnout.checkpoint.schemes.gptq import read_awq, read_gptq
from turnout.checkpoint.schemes.modelopt import read_modelopt
from turnout.checkpoint.schemes.native import read_fp8, read_mxfp4, read_mxfp8
from turnout.checkpoint.schemes.quark import read_quark
from turnout.checkpoint.settings import Settings

_MODELOPT_CONFIG = "hf_quant_config.json"


@dataclasses.dataclass(frozen=True)
class Scheme:
    method: str | None
    encodings: Encodings
    quantizes_kv: bool = False


def read_scheme(files: Files, config: Settings) -> Scheme:
    key = "compression_config" if "compression_config" in config else "quantization_config"
    if key in config:
        settings = config.section(key)
        method = settings.choice("quant_method", _READERS, "modelopt" if "quant_algo" in settings else None)
        if method == "fp8" and "expert_dtype" in config:
            settings.values.setdefault("expert_dtype", config.values["expert_dtype"])
    elif (beside := files.json(_MODELOPT_CONFIG)) is not None:
        settings = Settings(beside, f"{files.name}: {_MODELOPT_CONFIG}: ").section("quantization")
        method = "modelopt"
    else:
        return Scheme(None, lambda _: ())
    return Scheme(method, _READERS[method](settings), any(settings.values.get(key) for key in KV_KEYS))


_READERS: dict[str, Callable[[Settings], Encodings]] = {
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "modelopt": read_modelopt,
    "modelopt_fp4": read_modelopt,
    "modelopt_mixed": read_modelopt,
    "modelopt_mxfp8": read_modelopt,
    "mxfp4": read_mxfp4,
    "mxfp8": read_mxfp8,
    "quark": read_quark,
}
