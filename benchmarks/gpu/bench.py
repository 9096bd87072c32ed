"""What a check is given: the device, the workers, and the ways to report."""

import datetime
import gc
import importlib.metadata
import importlib.util
import platform
import sys
import warnings

import psutil
import torch

import planner
from benchmarks.gpu.results import MAX_PROFILES, PROFILES
from planner.worker.devices import open_device
from tests.support.device import EMULATED

CHECKS = {}
"""Each check's function and deadline, in the order in which they run."""
_WORKERS_SHARE = 0.8
_RECOVERY = "No work was lost"


def check(deadline_s, name=None):
    """Make a function of a `Bench` a check. It fails by raising, or by taking longer than `deadline_s` on a GPU."""

    def register(function):
        key = name or function.__name__
        assert key not in CHECKS, f"two checks are named {key}"
        CHECKS[key] = function, deadline_s
        return function

    return register


class Skip(Exception):
    """The device cannot do what the check is about."""


def describe_machine():
    """The hardware and software, with nothing that names the machine."""
    if not torch.cuda.is_available():
        raise planner.ConfigError(f"torch {torch.__version__} sees no such GPU. Pass `--device cpu` to rehearse.")
    card = torch.cuda.get_device_properties(0)
    return {
        "device": open_device("cuda:0").description(),
        "memory": f"{card.total_memory / 2**30:.1f} GiB",
        "compute capability": f"{card.major}.{card.minor}",
        "cores": psutil.cpu_count(),
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": importlib.metadata.version("transformers"),
        "OR-Tools": "installed" if importlib.util.find_spec("ortools") else "absent",
        "date": datetime.date.today().isoformat(),
    }


class Bench:
    """One check's view of the run."""

    def __init__(self, scratch, tell, *, cluster, cards, all_cards):
        self.device, self.rehearsal, self.scratch = torch.device("cuda:0"), EMULATED, scratch
        self.cards = cards
        """The card under test, and the second if there is one, as `CUDA_VISIBLE_DEVICES` names them."""
        self.all_cards = all_cards
        """The user's `CUDA_VISIBLE_DEVICES`, or None. This process sees only the card under test."""
        self.missed = []
        self._tell, self._cluster, self._recoveries = tell, cluster, []

    @property
    def has_bf16(self):
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def needs_memory_of_its_own(self):
        if torch.cuda.get_device_properties(self.device).is_integrated:
            raise Skip("The GPU shares the host's memory, which a ballast would exhaust.")

    def free_bytes(self):
        return torch.cuda.mem_get_info(self.device)[0]

    def wait(self):
        """Wait for this process's kernels."""
        torch.cuda.synchronize(self.device)

    def release_memory(self):
        gc.collect()
        self.wait()
        torch.cuda.empty_cache()

    def cluster(self, count=2):
        """The first listening workers, w0 and w1, each capped at an equal share of the device's free memory."""
        cap = {"memory": int(_WORKERS_SHARE * self.free_bytes() / count)}
        return self._cluster | {"devices": [device | cap for device in self._cluster["devices"][:count]]}

    def report(self, figures):
        """Add named figures to the results. They are kept even if the check then crashes."""
        self._tell(figures=figures)

    def target(self, met, text):
        """Fail the check at its end if a target of speed or accuracy was missed. A rehearsal judges none."""
        if not (met or self.rehearsal):
            self.missed.append(text)

    def save_profile(self, profile):
        """Leave a profile in the output folder, under its name."""
        assert len(list(self.scratch.glob(PROFILES))) < MAX_PROFILES, f"the folder takes {MAX_PROFILES} profiles"
        profile.save(self.scratch / PROFILES.replace("*", profile.name))

    def note_warning(self, message, category, filename, lineno, *_):
        """Log a warning, and put it in the results if it is planner's."""
        sys.stderr.write(warnings.formatwarning(message, category, filename, lineno))
        if issubclass(category, planner.PlannerWarning):
            self._tell(warnings=[str(message)])
            if _RECOVERY in str(message):
                self._recoveries.append(str(message))

    def take_recoveries(self):
        """The warnings of recovery since the last time. One that no check takes fails the check."""
        taken, self._recoveries = self._recoveries, []
        return taken
