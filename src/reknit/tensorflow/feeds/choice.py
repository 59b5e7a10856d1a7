"""Chooses the feed for the data that `fit` or `evaluate` was given."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from reknit.errors import ConfigError
from reknit.records.tf_data import RecordsDataset
from reknit.tensorflow.feeds.arrays import ArrayFeed
from reknit.tensorflow.feeds.base import RESUME_CHOICE, Feed, Resume
from reknit.tensorflow.feeds.iterated import DatasetFeed, IterableFeed
from reknit.tensorflow.feeds.pipelines import records_under
from reknit.tensorflow.feeds.py_datasets import PyDatasetFeed
from reknit.tensorflow.feeds.records import BufferedRecordsFeed, RecordsFeed
from reknit.tensorflow.feeds.tensors import is_arrays
from reknit.tensorflow.peers import Peers


def data_of(x: Any, y: Any = None, sample_weight: Any = None) -> Any:
    if is_arrays(x):
        if y is None and sample_weight is None:  # A bare list of inputs would pass for inputs and targets.
            return (x,) if isinstance(x, list | tuple) else x
        return (x, y) if sample_weight is None else (x, y, sample_weight)
    if y is not None or sample_weight is not None:
        raise ConfigError(
            "`y` and `sample_weight` are for NumPy arrays. Other data must have them in its batches."
        )
    return x


def feed_of(
    data: Any,
    peers: Peers,
    batch_size: int | None,
    *,
    shuffle: bool = False,
    seed: int | None = None,
    resume: Resume = "restart",
) -> Feed:
    """Return the feed for `data`, which is a tuple of arrays or a source of batches."""
    if is_arrays(data):
        return ArrayFeed(data, peers, batch_size or 32, (seed or 0) if shuffle else None)
    if batch_size is not None:
        raise ConfigError(
            "`batch_size` is for arrays. This data makes its own batches, which count as global."
        )
    if hasattr(data, "to_tf_dataset"):
        data = data.to_tf_dataset()
    if isinstance(data, RecordsDataset) and not data.counts:
        return RecordsFeed(data, peers, resume)
    if isinstance(data, tf.data.Dataset):
        return (BufferedRecordsFeed if records_under(data) else DatasetFeed)(data, peers, resume, seed)
    if hasattr(data, "on_epoch_end"):
        return PyDatasetFeed(data, peers, seed or 0, shuffle=shuffle, must_repeat=resume != "restart")
    refused = tf.distribute.DistributedDataset | list | tuple | dict
    if isinstance(data, refused) or not isinstance(data, Iterable):
        raise ConfigError(
            f"`fit` cannot read a {type(data).__name__}. Give it NumPy arrays, an undistributed "
            "tf.data.Dataset, `Records.to_tf_dataset(parse)`, a PyDataset or a generator of batches."
        )
    if resume == "exact":
        raise ConfigError(f"A {type(data).__name__} has no position that can be saved. {RESUME_CHOICE}")
    return IterableFeed(data, peers, resume)
