"""What the other tests take on trust of the emulated cards."""

from tests.support.emulated_gpu import peaks

MIB = 2**20
SHARING = """
import os, subprocess, sys, pytest, torch

def take(mebibytes, card=0):
    return torch.empty(mebibytes * 2**20, dtype=torch.uint8, device=card)

def free():
    return torch.cuda.mem_get_info()[0] / 2**20

take(40)
assert (torch.cuda.memory_allocated(), free()) == (0, 24)
other = "import torch; x = torch.empty(20 * 2**20, dtype=torch.uint8, device=0); print(flush=True); input()"
with subprocess.Popen([sys.executable, "-c", other], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
    process.stdout.readline()
    assert free() == 4
    pytest.raises(torch.OutOfMemoryError, take, 45)
    process.kill()
assert free() == 24
torch.cuda.empty_cache()
assert (free(), torch.cuda.max_memory_reserved()) == (64, 40 * 2**20)
torch.cuda.reset_peak_memory_stats()
assert torch.cuda.max_memory_reserved() == 0

torch.cuda.set_per_process_memory_fraction(10.5 * 2**20 / torch.cuda.mem_get_info()[1], 0)
kept = take(10), take(30, card=1)
pytest.raises(torch.OutOfMemoryError, take, 1)
with pytest.raises(RuntimeError, match="same device"):
    kept[0][:2] + kept[1][:2]
print(os.getpid(), process.pid)
"""


def test_processes_share_a_card_and_their_peaks_outlast_them(machine, python_on):
    env = machine("8.6:64,6.1:32")
    one, other = map(int, python_on(env, "-c", SHARING).split())
    assert peaks(env) == {one: [40 * MIB, 30 * MIB], other: [20 * MIB, 0]}
