"""A causal language model with LoRA, on padded batches."""

from functools import partial

import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import BatchEncoding, LlamaConfig, LlamaForCausalLM

from tests.libraries.models import GLOBAL_BATCH, QUIET, devices, result


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        base = LlamaForCausalLM(LlamaConfig(vocab_size=13, initializer_range=0.5, **sizes))
        self.model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"]))

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss, batch_size=int((batch["labels"][:, 1:] != -100).sum()))

    def predict_step(self, batch):
        last = batch["attention_mask"].sum(1) - 1
        return self.model(**batch).logits[torch.arange(len(last)), last]

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.05, momentum=0.5)


def collate(texts):
    pad = partial(pad_sequence, texts, batch_first=True)
    labels = pad(padding_value=-100)
    return BatchEncoding({"input_ids": pad(), "attention_mask": (labels != -100).long(), "labels": labels})


def loader(count, ranks, **options):
    texts = [(torch.arange(2 + number * 5 % 7) * 3 + number) % 13 for number in range(count)]
    return DataLoader(texts, batch_size=GLOBAL_BATCH // ranks, collate_fn=collate, **options)


def run(ranks, strategy="lockstep"):
    model, trainer = LanguageModel(), L.Trainer(max_epochs=2, **QUIET, **devices(ranks, strategy))
    trainer.fit(model, loader(11, ranks, shuffle=True), loader(7, ranks))
    metric = trainer.callback_metrics["val_loss"]
    return result(model, metric, torch.cat(trainer.predict(model, loader(5, ranks))))


def parts():
    return LanguageModel(), loader(11, 2)
