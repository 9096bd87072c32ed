"""Fine-tunes that leave little room on their cards, for `script.py`, and how two runs of one are compared."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file

SCRIPT = Path(__file__).with_name("script.py")


class FineTune(NamedTuple):
    free_mib: tuple[int, ...]
    """On each card. The first is also the script's own."""
    recipe: dict
    tolerance: float = 1e-3
    """The share by which a loss may differ from the plain run's."""

    def arguments(self, output):
        return [str(SCRIPT), json.dumps(self.recipe), str(output)]

    def compare(self, output, plain_output):
        """Assert that two runs logged and saved the same. Returns the largest share by which a loss differs."""
        losses, expected = (json.loads((folder / "losses.json").read_text()) for folder in (output, plain_output))
        errors = [abs(loss / plain - 1) for loss, plain in zip(losses, expected, strict=True)]
        assert all(error <= self.tolerance for error in errors), f"the losses are {losses}, and plainly {expected}"
        [file] = plain_output.glob("*.safetensors")
        saved, expected = load_file(output / file.name), load_file(file)
        assert saved.keys() == expected.keys(), f"{file.name} differs in {saved.keys() ^ expected.keys()}"
        for name, tensor in expected.items():  # Adam makes whole steps of gradients that are mere rounding.
            error = (saved[name].float() - tensor.float()).norm() / tensor.float().norm()
            assert error <= math.sqrt(self.tolerance), f"the saved {name} is off by {error:.1%}"
        return max(errors)


def llama(layers, width=1024, inner=2816, **more):
    """By default, a layer has 49 MiB of weights."""
    return {"config": {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, **more}}


ON_THE_CARD, AUTO, LORA = {"load": {"device_map": "cuda:0"}}, {"load": {"device_map": "auto"}}, {"lora": True}
LONG_ROW_LATER = {"lengths": [16, 24, 1024, 16], "arguments": {"gradient_checkpointing": True}}
FINE_TUNES = {
    "small": FineTune((1024, 768), llama(2, 64, 128)),
    "lora": FineTune((1024,), llama(12) | LORA | ON_THE_CARD),
    "full": FineTune((960, 800), llama(5) | ON_THE_CARD),
    "two_cards": FineTune((960, 800), llama(20) | LORA | AUTO),
    "offloaded": FineTune((640,), llama(14) | LORA | AUTO),
    "qlora": FineTune(
        (1024, 768), llama(4, 256, 512) | LORA | AUTO | {"four_bits": True, "arguments": {"bf16": True}}, 0.02
    ),
    "long_row": FineTune((640,), llama(24, 128, 2048, num_attention_heads=1) | LORA | LONG_ROW_LATER),
}
