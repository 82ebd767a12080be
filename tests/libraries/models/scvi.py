import numpy as np
import scvi
import torch
from anndata import AnnData

from tests.libraries.models import GLOBAL_BATCH, devices, result


class WithoutNoise(torch.nn.Module):
    """An encoder whose sample is its mean, since two ranks draw other noise than one process."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, *inputs):
        with torch.random.fork_rng():
            posterior, _ = self.encoder(*inputs)
        return posterior, posterior.loc


def autoencoder():
    scvi.settings.seed = 0
    cells = AnnData(np.random.default_rng(0).poisson(3, (34, 6)).astype("float32"))
    scvi.model.SCVI.setup_anndata(cells)
    model = scvi.model.SCVI(cells, n_hidden=8, n_latent=2, dropout_rate=0.0, use_batch_norm="none")
    model.module.z_encoder = WithoutNoise(model.module.z_encoder)
    return model


def run(ranks, strategy="lockstep", **options):
    model = autoencoder()
    model.train(
        max_epochs=2,
        batch_size=GLOBAL_BATCH // ranks,
        train_size=0.67,  # 23 cells
        check_val_every_n_epoch=1,
        enable_progress_bar=False,
        **devices(ranks, strategy),
        **options,
    )
    metrics = torch.stack([model.trainer.callback_metrics[name] for name in ("elbo_validation", "validation_loss")])
    return result(model.module, metrics, model.get_latent_representation())


def parts():
    model = autoencoder()
    return scvi.train.TrainingPlan(model.module), scvi.dataloaders.AnnDataLoader(model.adata_manager, batch_size=2)
