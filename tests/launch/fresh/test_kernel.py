"""One real kernel, used as a person would."""

import nbformat
from nbclient import NotebookClient

CELLS = {
    "define": """
import os, signal, threading
from dataclasses import dataclass
import lightning as L, psutil, torch
from lightning.pytorch.callbacks import EarlyStopping, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader
import lightning_lockstep

(torch.randn(800, 800) @ torch.randn(800, 800)).sum()
THREADS, KERNEL = torch.get_num_threads(), os.getpid()

@dataclass
class Guess:
    value: float

class Model(L.LightningModule):
    def __init__(self, act=lambda model: None):
        super().__init__()
        self.layer, self.act = torch.nn.Linear(2, 1), act
    def training_step(self, batch, index):
        if self.global_rank == 1:
            self.act(self)
        return self.layer(batch).pow(2).mean()
    def validation_step(self, batch, index):
        self.log("loss", self.layer(batch).pow(2).mean())
    test_step = validation_step
    def predict_step(self, batch, index):
        return [Guess(value) for value in batch[:, 0].tolist()]
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)

def trainer(devices=2, max_epochs=1, **options):
    return L.Trainer(strategy="lockstep", accelerator="cpu", devices=devices, max_epochs=max_epochs, **options)

rows = torch.arange(22.0).view(11, 2)
data = DataLoader(rows, batch_size=2, collate_fn=lambda batch: torch.stack(batch))
""",
    "fit": """
model, stopper = Model(lambda model: print("rank 1 speaking")), EarlyStopping("loss")
t = trainer(logger=[CSVLogger("."), TensorBoardLogger(".")], callbacks=[stopper, TQDMProgressBar()])
t.fit(model, DataLoader(rows, batch_size=2, num_workers=1), data)
assert t.global_step == 3 and t.optimizers[0].state and stopper.best_score == t.callback_metrics["loss"]
""",
    "go on": """
assert abs(t.test(model, data, ckpt_path="best")[0]["loss"] - stopper.best_score) < 1e-3
assert sum(t.predict(model, data), []) == [Guess(value) for value in rows[:, 0].tolist()]
t.save_checkpoint("by_hand.ckpt")
t.fit_loop.max_epochs = 2
t.fit(model, data, data)
assert t.global_step == 6
""",
    "rank raises": "trainer().fit(Model(lambda model: 1 / 0), data)",
    "unpicklable": "model.lock = threading.Lock(); trainer().fit(model, data)",
    "interrupted": """
def interrupt(model):
    if model.global_step == 2:
        os.kill(KERNEL, signal.SIGINT)
trainer(max_epochs=-1).fit(Model(interrupt), data)
""",
    "still usable": """
bars = [RichProgressBar()] if L.__version__ >= "2.6" else []  # that of 2.5.0 fails with today's rich
t, model = trainer(devices=3, callbacks=bars), Model()
t.fit(model, data)
t.test(model, data)
assert not torch.distributed.is_initialized() and "LOCAL_RANK" not in os.environ
assert torch.get_num_threads() == THREADS and len(psutil.Process().children(recursive=True)) == 1
""",
    "collective": "model.all_gather(torch.ones(1))",
}


def test_a_kernel_holds_the_run_and_survives_its_failures(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in CELLS.values()])
    NotebookClient(notebook, timeout=90, allow_errors=True, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}
    errors = {name: out for name, outs in outputs.items() for out in outs if out.output_type == "error"}
    assert {name: error.ename for name, error in errors.items()} == {
        "rank raises": "RankFailedError",
        "unpicklable": "ConfigurationError",
        "interrupted": "KeyboardInterrupt",
        "collective": "LockstepError",
    }, "\n".join(f"{name}: {error.ename}: {error.evalue[:600]}" for name, error in errors.items())
    assert "rank 1 speaking" in "".join(out.get("text", "") for out in outputs["fit"])
    assert "lambda model: 1 / 0" in errors["rank raises"].evalue
    assert "`model.lock`" in errors["unpicklable"].evalue
