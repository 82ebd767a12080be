import lightning as L
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

from tests.libraries.models import GLOBAL_BATCH, QUIET, devices, result


class GraphClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = GCNConv(3, 4), torch.nn.Linear(4, 2)

    def forward(self, graphs):
        return self.head(global_mean_pool(self.convolution(graphs.x, graphs.edge_index).tanh(), graphs.batch))

    def training_step(self, graphs):
        return F.cross_entropy(self(graphs), graphs.y)

    def validation_step(self, graphs):
        self.log("val_loss", F.cross_entropy(self(graphs), graphs.y), batch_size=graphs.num_graphs)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


def graphs(count):
    return [
        Data(x=torch.randn(nodes, 3).double(), edge_index=torch.randint(nodes, (2, 2 * nodes)), y=nodes % 2)
        for nodes in range(3, 3 + count)
    ]


def run(ranks, strategy="lockstep"):
    torch.manual_seed(0)
    model, size = GraphClassifier().double(), GLOBAL_BATCH // ranks
    data = LightningDataset(graphs(11), graphs(7), pred_dataset=graphs(5), batch_size=size)
    trainer = L.Trainer(max_epochs=2, **QUIET, **devices(ranks, strategy))
    trainer.fit(model, data)
    return result(model, trainer.callback_metrics["val_loss"], torch.cat(trainer.predict(model, data)))


def parts():
    torch.manual_seed(0)
    return GraphClassifier().double(), DataLoader(graphs(11), batch_size=2)
