"""timm's ResNet-18, with an exponential average of its weights and of its BatchNorms' statistics."""

import timm
import torch
from timm.utils import ModelEmaV3
from torch.nn import functional as F

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = timm.create_model("resnet18", num_classes=10).to(device)
average = ModelEmaV3(model, decay=0.9)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
images = torch.utils.data.TensorDataset(torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))

model.train()
for step, (inputs, labels) in enumerate(torch.utils.data.DataLoader(images, batch_size=16, shuffle=True), 1):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(inputs.to(device)), labels.to(device))
    loss.backward()
    optimizer.step()
    average.update(model, step=step)
    print(f"step {step}: loss {loss.item():.4f}")

with torch.no_grad():
    result = average.module(images.tensors[0][:4].to(device)), average.module.state_dict()
