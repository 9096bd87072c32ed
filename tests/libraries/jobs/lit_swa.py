"""Lightning's stochastic weight averaging, which ends with a pass that recomputes BatchNorm's statistics."""

import lightning as L
import tiny
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


L.seed_everything(0)
model, data = Classifier(), DataLoader(TensorDataset(torch.randn(12, 8), torch.randint(3, (12,))), batch_size=4)
quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu" if tiny.ON_CPU else "gpu", "devices": 1}
trainer = L.Trainer(max_epochs=3, callbacks=[StochasticWeightAveraging(0.05, swa_epoch_start=1)], **quiet)
trainer.fit(model, data)
result = model.state_dict()
