"""Runs the nvcc command that it is given, and fails if a Hopper kernel in it spills registers."""

import re
import subprocess
import sys
from pathlib import Path

# Bytes of spill stores in one function. A few values saved outside the inner loops cost nothing.
MAX_SPILLED = 32
REPORT = re.compile(r"Function properties for (\w+)\n\s*\d+ bytes stack frame, (\d+) bytes spill stores")
# ptxas then runs each wgmma alone, which is as costly as a spill.
SERIALISED = re.compile(r"wgmma\.mma_async instructions are serialized.*")
CHATTER = re.compile(r"^(ptxas info\s*:.*|\s*\d+ bytes stack frame.*)\n", re.MULTILINE)


def faults(log: str) -> list[str]:
    reports = REPORT.findall(log)
    if len(reports) < log.count("Compiling entry function"):
        return ["ptxas's report on some kernels was not understood"]
    spills = [f"{name} spills {size} bytes" for name, size in reports if int(size) > MAX_SPILLED]
    return spills + SERIALISED.findall(log)


def main(command: list[str]) -> int:
    if "sm90" not in Path(command[command.index("-c") + 1]).parts:
        return subprocess.run(command).returncode
    run = subprocess.run(
        [*command, "-Xptxas=-v"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    sys.stderr.write(CHATTER.sub("", run.stdout))
    if run.returncode != 0 or not (found := faults(run.stdout)):
        return run.returncode
    # Or the next build would take it for done.
    Path(command[command.index("-o") + 1]).unlink()
    print(*(f"error: {fault}" for fault in found), sep="\n", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
