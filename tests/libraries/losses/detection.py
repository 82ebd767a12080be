"""A detector, whose loss adds a cross-entropy with class weights to two sums divided by the number of boxes."""

import torch
from torch.utils.data import DataLoader
from transformers import YolosConfig, YolosForObjectDetection

from tests.libraries.losses import Module

CLASSES = 3
# In the first batch, one rank has no box at all.
BOXES = [0, 0, 0, 4, 0, 3, 1, 5, 2, 0, 1, 1, 4, 1]


class Yolos(Module):
    def __init__(self):
        super().__init__()
        config = YolosConfig(
            num_labels=CLASSES,
            image_size=[8, 8],
            patch_size=4,
            num_detection_tokens=6,
            use_mid_position_embeddings=False,
            hidden_size=8,
            intermediate_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            initializer_range=0.3,
        )
        self.model = YolosForObjectDetection(config)
        # These start as zeros. Rounding would then decide the matching, and LayerNorm's gradient would explode.
        embeddings = self.model.vit.embeddings
        for parameter in (embeddings.cls_token, embeddings.detection_tokens, embeddings.position_embeddings):
            torch.nn.init.normal_(parameter)

    def losses(self, batch):
        outputs = self.model(pixel_values=batch["pixel_values"], labels=batch["labels"])
        return {"loss": outputs.loss, **outputs.loss_dict}

    def batch_size(self, batch):
        return len(batch["pixel_values"])


def annotation(boxes):
    centers = 0.3 + 0.4 * torch.rand(boxes, 2)
    sizes = 0.1 + 0.4 * torch.rand(boxes, 2)
    return {"class_labels": torch.randint(CLASSES, (boxes,)), "boxes": torch.cat([centers, sizes], dim=1)}


def collate(samples):
    images, labels = zip(*samples, strict=True)
    return {"pixel_values": torch.stack(images), "labels": list(labels)}


def photos(count, batch_size):
    samples = [(torch.randn(3, 8, 8), annotation(boxes)) for boxes in BOXES[:count]]
    return DataLoader(samples, batch_size=batch_size, collate_fn=collate)
