"""Losses over the labelled nodes of graphs of unequal size."""

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, SAGEConv

from tests.libraries.losses import Module

OUTPUTS = 3
NODES = [3, 4, 3, 17, 5, 12, 20, 9, 3, 4, 7, 3, 15, 4]


class NodeModel(Module):
    def __init__(self):
        super().__init__()
        self.first = GCNConv(3, 4)
        self.second = SAGEConv(4, OUTPUTS)

    def forward(self, batch):
        return self.second(self.first(batch.x, batch.edge_index).tanh(), batch.edge_index)

    def batch_size(self, batch):
        return batch.num_graphs


class NodeClassifier(NodeModel):
    def losses(self, batch):
        return {"loss": F.cross_entropy(self(batch)[batch.mask], batch.y[batch.mask])}


class NodeRegressor(NodeModel):
    def losses(self, batch):
        return {"loss": F.mse_loss(self(batch)[batch.mask], batch.target[batch.mask])}


def graph(nodes):
    mask = torch.rand(nodes) < 0.6
    mask[0] = True
    return Data(
        x=torch.randn(nodes, 3),
        edge_index=torch.randint(nodes, (2, 2 * nodes)),
        y=torch.randint(OUTPUTS, (nodes,)),
        target=torch.randn(nodes, OUTPUTS),
        mask=mask,
    )


def graphs(count, batch_size):
    return DataLoader([graph(nodes) for nodes in NODES[:count]], batch_size=batch_size)


def partly_unlabelled_graphs(count, batch_size):
    """In the first batch, one rank has no labelled node. Its own mean is NaN, and one process's is not."""
    samples = [graph(nodes) for nodes in NODES[:count]]
    for index in (0, 1, 2, 4):
        samples[index].mask[:] = False
    return DataLoader(samples, batch_size=batch_size)
