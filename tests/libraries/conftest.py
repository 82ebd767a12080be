import pytest
import torch


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """The libraries write logs and checkpoints into the working folder."""
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
