"""LoRA on a model whose tied head, with the logits of one row, is larger than any worker's `memory`."""

import torch
from torch import nn

WORDS, WIDTH, LENGTH = 64_000, 256, 80
"""The head takes 62 MiB, and a row's logits 20."""


class FatHead(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.adapter = nn.Embedding(WORDS, WIDTH).requires_grad_(False), nn.Linear(WIDTH, WIDTH)
        self.words.weight.mul_(0.05)

    def forward(self, tokens):
        logits = nn.functional.linear(self.adapter(self.words(tokens)).tanh(), self.words.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def loop(model, optimizer):
    """Two steps, with an evaluation and a write of all weights between them. Returns the losses."""
    tokens, losses = torch.randint(WORDS, (1, LENGTH), generator=torch.Generator().manual_seed(0)), []
    for step in range(2):
        (loss := model.train()(tokens)).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            losses.append(loss.item())
            if not step:
                losses.append(model.eval()(tokens).item())
                model.load_state_dict({name: 0.5 * value for name, value in model.state_dict().items()})
    return losses
