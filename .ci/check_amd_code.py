"""Reads a file of AMD assembly, and fails unless each kernel in it is fit to run."""

import re
import sys
from pathlib import Path

MATRIX_KERNELS = ("gemm_kernel", "flash_kernel", "scores_kernel", "tile_linear_kernel")
KERNEL = re.compile(r"^(\w+):[^\n]*; @\1\n(.*?)\.amdhsa_kernel \1\n(.*?)\.end_amdhsa_kernel", re.M | re.S)


def faults(name: str, code: str, descriptor: str) -> list[str]:
    found = []
    if not re.search(r"\.amdhsa_private_segment_fixed_size 0\n", descriptor) or "scratch_" in code:
        found.append("uses scratch memory")
    if "s_swappc" in code:
        found.append("calls a function, which may use scratch memory")
    if any(kind in name for kind in MATRIX_KERNELS) and "v_mfma_f32_16x16x16" not in code:
        found.append("has no MFMA instruction")
    return found


def main(path: Path) -> None:
    text = path.read_text()
    kernels = KERNEL.findall(text)
    if not kernels or len(kernels) != text.count(".end_amdhsa_kernel"):
        sys.exit(f"{path}: could not find the code of every kernel.")
    lines = [f"{path}: {kernel[0]} {fault}." for kernel in kernels for fault in faults(*kernel)]
    if lines:
        sys.exit("\n".join(lines))
    print(f"{path.name}: {len(kernels)} kernels, no scratch, {text.count('v_mfma_')} MFMA instructions")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
