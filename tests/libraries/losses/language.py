"""Causal language models, on texts of unequal lengths. Each batch is padded to its longest text."""

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, MixtralConfig, MixtralForCausalLM

from tests.libraries.losses import Module

VOCABULARY = 13
LENGTHS = [2, 3, 2, 11, 4, 9, 12, 7, 2, 3, 5, 2, 10, 3]
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}


class Llama(Module):
    def __init__(self):
        super().__init__()
        self.model = LlamaForCausalLM(LlamaConfig(**SIZES))

    def losses(self, batch):
        return {"loss": self.model(**batch).loss}


class Mixtral(Module):
    """The router's loss is a product of two means over the batch's tokens, so it is no mean of the ranks' losses."""

    def __init__(self):
        super().__init__()
        config = MixtralConfig(num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.1, **SIZES)
        self.model = MixtralForCausalLM(config)

    def losses(self, batch):
        outputs = self.model(**batch)
        return {"loss": outputs.loss, "aux_loss": outputs.aux_loss}


def collate(texts):
    labels = pad_sequence(texts, batch_first=True, padding_value=-100)
    input_ids = pad_sequence(texts, batch_first=True)
    return {"input_ids": input_ids, "attention_mask": (labels != -100).long(), "labels": labels}


def texts(count, batch_size):
    samples = [torch.randint(1, VOCABULARY, (length,)) for length in LENGTHS[:count]]
    return DataLoader(samples, batch_size=batch_size, collate_fn=collate)
