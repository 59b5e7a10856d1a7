"""What the plain scripts have in place of `Records` and `Batches`, written from the manual alone."""

import os

import xxhash

_MASK = 2**64 - 1


def shuffled(count, seed, epoch):
    start = xxhash.xxh3_64_intdigest(f"{seed}/{epoch}/records".encode())

    def key(index):
        z = (start + (index + 1) * 0x9E3779B97F4A7C15) & _MASK
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK
        return z ^ z >> 31

    return sorted(range(count), key=key)


class InOrder:
    """An iterator of `load(indices)`, for this rank's share of each batch."""

    def __init__(self, count, load, *, global_batch_size, shuffle, last_batch, epochs=None):
        self._count, self._load, self._size = count, load, global_batch_size
        self._shuffle, self._last_batch, self._is_endless = shuffle, last_batch, epochs is None
        self._epoch, self._left = 0, []
        self._add_epoch()

    def __iter__(self):
        return self

    def __next__(self):
        if len(self._left) < (1 if self._last_batch == "short" else self._size):
            self._add_epoch()
            if not self._is_endless:
                raise StopIteration
        batch, self._left = self._left[: self._size], self._left[self._size :]
        return self._load(batch[int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])])

    def _add_epoch(self):
        carried = self._left if self._last_batch == "carry" else []
        order = shuffled(self._count, 0, self._epoch) if self._shuffle else range(self._count)
        self._left, self._epoch = [*carried, *order], self._epoch + 1
