"""Gives a process its machine's emulated cards as soon as it imports torch."""

import ctypes
import importlib.util
import itertools
import os
import sys


def visible_cards():
    cards = {str(place): card for place, card in enumerate(os.environ["EMULATED_GPUS"].split(","))}
    asked = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(cards)).split(",")
    return {int(place): cards[place] for place in itertools.takewhile(cards.__contains__, asked)}


class OnImportOfTorch:
    busy = False

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self.busy or not visible_cards():
            return None
        self.busy = True
        spec = importlib.util.find_spec(name)
        self.busy, run = False, spec.loader.exec_module

        def exec_module(torch):
            native = ctypes.CDLL(os.environ["EMULATED_GPUS_LIBRARY"])  # Before torch asks once whether it has CUDA.
            run(torch)
            import emulated_cuda

            emulated_cuda.install(native, visible_cards())

        spec.loader.exec_module = exec_module
        return spec


if "EMULATED_GPUS" in os.environ:
    sys.meta_path.insert(0, OnImportOfTorch())
