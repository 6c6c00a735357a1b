"""The model in `stored.pt`, which holds each kind of object that release 9911a0c's `convert` added.

That release made the file with `torch.save(numdnn.torch.convert(make()), path)`.
"""

import torch
from torch import nn
from torch.nn import functional as F


class Doubled(nn.Conv1d):
    def forward(self, x):
        return 2 * super().forward(x)


class Stored(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU(), Doubled(2, 2, 1), nn.ConvTranspose1d(2, 2, 2),
            nn.GroupNorm(1, 2), nn.InstanceNorm1d(2), nn.Upsample(scale_factor=4), nn.MaxPool1d(2), nn.AvgPool1d(2, 1),
            nn.AdaptiveMaxPool1d(4), nn.AdaptiveAvgPool1d(3), nn.LayerNorm(3), nn.RMSNorm(3), nn.Softmax(2),
        )  # fmt: skip
        self.memory, self.head = nn.GRU(3, 2), nn.Linear(2, 2)

    def features(self, x):
        return F.avg_pool1d(self.body(x), 1)

    def forward(self, x):
        return F.relu(self.head(self.memory(self.features(x))[0]))


def make():
    torch.manual_seed(0)
    return Stored()
