"""The CPU kernels share their cores with other processes, with no setting."""

import os
import subprocess
import sys

import pytest

# The processor time that idle threads spin away is steadier than the wall time that it costs.
_SPINNING = """
import os, statistics, time
os.sched_setaffinity(0, {cores})
import torch, turnout
torch.set_num_threads(2)
weights = (turnout.Weight.dense(torch.randn(4, rows, 512).bfloat16()) for rows in (1024, 512))
experts = turnout.Experts(*weights)
x, logits = torch.randn(1, 512).bfloat16(), torch.randn(1, 4)
spun = []
for _ in range(21):
    end = time.monotonic() + 0.05
    while time.monotonic() < end:
        turnout.moe_from_logits(x, experts, logits, 4)
    start = time.process_time()
    time.sleep(0.02)
    spun.append(time.process_time() - start)
print(statistics.median(spun))
"""


def _seconds_spun(cores, **settings):
    defaults = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    command = [sys.executable, "-c", _SPINNING.format(cores=cores)]
    return float(subprocess.check_output(command, env=defaults | settings))


@pytest.fixture
def busy_cores():
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        pytest.skip("needs two cores")
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in cores]
    try:
        for loop, core in zip(loops, cores, strict=True):
            os.sched_setaffinity(loop.pid, {core})
        yield cores
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


@pytest.mark.slow
def test_idle_threads_stop_spinning(busy_cores):
    # libgomp's own default, which holds once the user states it.
    assert _seconds_spun(busy_cores) < _seconds_spun(busy_cores, GOMP_SPINCOUNT="300000") / 3
