"""These tests need a real NVIDIA GPU and a CUDA build of torch. `make test-gpu` runs them."""

import os

import pytest
import torch

VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")


@pytest.fixture(autouse=True)
def _real_gpu(project, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if VISIBLE is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE)
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, and a CUDA build of torch")
    project.use_bundled_kernel()
