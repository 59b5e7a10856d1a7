"""A dataset with random augmentation, for the tests of loaders."""

import random

import torch


class Augmented(torch.utils.data.Dataset):
    """Each sample draws from PyTorch's generator, from Python's, and from the dataset's own."""

    def __init__(self, size=6):
        self.size, self.own = size, random.Random(0)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + torch.rand(()) + random.random() + self.own.random()
