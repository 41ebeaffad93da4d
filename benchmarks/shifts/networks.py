"""The small network that the study trains from scratch on sensor windows and mel bands."""

import datasets
import numpy as np
import torch
from torch import Tensor, nn

WIDTH = 48


class SignalNetwork(nn.Module):
    """Three strided 1-D convolutions, a mean over time, and a linear head.

    Args:
        train: The training rows, which give the classes and each channel's mean and standard deviation.
        batchnorm: Use BatchNorm. By default it is GroupNorm, under which a row's output does not depend on its batch.
    """

    def __init__(self, train: datasets.Dataset, batchnorm: bool = False) -> None:
        super().__init__()
        sample = train.with_format("numpy")[range(0, len(train), 7)]["signal"]
        self.register_buffer("mean", torch.tensor(np.mean(sample, axis=(0, 2)))[:, None])
        self.register_buffer("std", torch.tensor(np.std(sample, axis=(0, 2)))[:, None])
        self.layers = nn.Sequential()
        for channels in (len(self.mean), WIDTH, WIDTH):
            norm = nn.BatchNorm1d(WIDTH) if batchnorm else nn.GroupNorm(4, WIDTH)
            self.layers.extend([nn.Conv1d(channels, WIDTH, 5, stride=2, padding=2), norm, nn.ReLU()])
        self.head = nn.Linear(WIDTH, train.features["label"].num_classes)

    def forward(self, signal: Tensor) -> Tensor:
        return self.head(self.layers((signal - self.mean) / self.std).mean(dim=2))
