"""Fine-tuning a Hugging Face text classifier, here a tiny one with random weights."""

import lightning as L
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tests.ranks import run_ranks
from tests.toys import assert_all_equal, trainer, weights


def texts(count, batch_size, **options):
    from transformers import BatchEncoding

    def pad(rows):
        ids = pad_sequence([torch.arange(1, 3 + row % 5) + row for row in rows], batch_first=True)
        return BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.tensor(rows) % 2})

    return DataLoader(range(count), batch_size, collate_fn=pad, **options)


class Classifier(L.LightningModule):
    def __init__(self):
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        super().__init__()
        no_dropout = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
        config = DistilBertConfig(vocab_size=32, dim=8, hidden_dim=16, n_layers=1, n_heads=2, **no_dropout)
        self.model = DistilBertForSequenceClassification(config).double()
        self.outputs = []

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.outputs.append(self.model(**batch).logits.argmax(1) == batch["labels"])

    def on_validation_epoch_end(self):
        self.log("accuracy", torch.cat(self.outputs).double().mean())
        self.outputs.clear()

    def test_step(self, batch):
        self.log("test_loss", self.model(**batch).loss)

    def predict_step(self, batch):
        return self.model(**batch).logits

    def configure_optimizers(self):
        from transformers import get_linear_schedule_with_warmup

        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = get_linear_schedule_with_warmup(optimizer, 2, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def program(strategy, batch_size):
    torch.manual_seed(0)
    model, run = Classifier(), trainer(strategy, max_epochs=2, gradient_clip_val=1.0, num_sanity_val_steps=2)
    run.fit(model, texts(13, batch_size, shuffle=True), texts(9, batch_size))
    figures = {"accuracy": run.callback_metrics["accuracy"].item()}
    (tested,) = run.test(model, texts(7, batch_size), verbose=False)
    return weights(model), figures | tested, torch.cat(run.predict(model, texts(9, batch_size)))


def test_fit_test_and_predict_equal_one_process_s():
    trained, figures, logits = zip(*run_ranks(lambda: program("lockstep", 2)), strict=True)
    alone = program("auto", 4)
    assert_all_equal(trained, alone[0], 1e-8)
    assert figures == (pytest.approx(alone[1]),) * 2
    assert_all_equal(logits, alone[2], 1e-8)
