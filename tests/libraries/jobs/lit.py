"""Lightning, with logging, a validation and its checkpoint."""

import lightning as L
import tiny
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self, width=16, lr=1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.hidden, self.head = nn.Linear(8, width), nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.hidden(x).relu())

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_loss", F.cross_entropy(self(x), y))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


L.seed_everything(0)
model = Classifier()
train, val = (DataLoader(TensorDataset(torch.randn(16, 8), torch.randint(3, (16,))), batch_size=8) for _ in range(2))
accelerator = "cpu" if tiny.ON_CPU else "gpu"
trainer = L.Trainer(max_epochs=2, accelerator=accelerator, logger=False, enable_progress_bar=False)
trainer.fit(model, train, val)
saved = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
result = {"logged": dict(trainer.callback_metrics), "saved": saved.state_dict()}
