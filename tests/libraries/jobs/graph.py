"""torch_geometric: classifies the `nodes` of one graph, or batches of `graphs`."""

import sys

import tiny
import torch
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool


class Nodes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = GCNConv(8, 16), GCNConv(16, 3)

    def forward(self, data):
        x, edge_index = data.x, data.edge_index
        return F.log_softmax(self.conv2(self.conv1(x, edge_index).relu(), edge_index), dim=1)


class Graphs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.lin = GCNConv(8, 16), GCNConv(16, 16), torch.nn.Linear(16, 3)

    def forward(self, x, edge_index, batch):
        return self.lin(global_mean_pool(self.conv2(self.conv1(x, edge_index).relu(), edge_index), batch))


def graph(nodes, labels):
    return Data(x=torch.randn(nodes, 8), edge_index=torch.randint(nodes, (2, 3 * nodes)), y=torch.randint(3, (labels,)))


def predict(data):
    return model(data) if of_nodes else model(data.x, data.edge_index, data.batch)


torch.manual_seed(0)
of_nodes = {"nodes": True, "graphs": False}[sys.argv[1]]
model = (Nodes() if of_nodes else Graphs()).to(tiny.DEVICE)
batches = [graph(30, 30)] * 3 if of_nodes else DataLoader([graph(5 + i % 7, 1) for i in range(22)], batch_size=8)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)

model.train()
for data in batches:
    data = data.to(tiny.DEVICE)
    optimizer.zero_grad()
    F.cross_entropy(predict(data), data.y).backward()
    optimizer.step()

model.eval()
result = predict(data).detach()
