"""Has Lightning make its training loaders so that reknit reads them, with one global batch at any size."""

import itertools
from contextlib import ExitStack
from typing import Any
from unittest import mock

from reknit.errors import ConfigError
from reknit.lightning.library import Library
from reknit.lightning.loaders import TrainingLoaders
from reknit.worker.loops.passes import Place
from reknit.worker.loops.resizing import WITH_MIN_HOSTS, KeptBatches, can_keep_schedule
from reknit.worker.trainers.patching import Method, wrap_method


class DataSetup:
    def __init__(self, trainer: Any, library: Library, kept: KeptBatches | None) -> None:
        self.loaders = TrainingLoaders()
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self._module = library.module("loops.fit_loop")
        self._kept = kept

    @property
    def is_due(self) -> bool:
        return self._loop._combined_loader is None or bool(self._loop._should_reload_train_dl)

    def run(self, setup_data: Method) -> None:
        numbers = itertools.count()

        def process(process_loader: Method, *arguments: Any) -> Any:
            loader = process_loader(*arguments)
            if self._kept:
                self._kept.keep(loader, str(next(numbers)), {}, is_training=True)
            return loader

        def select_fetcher(select: Method, *arguments: Any) -> Any:
            fetcher = select(*arguments)
            fetcher.setup = lambda combined: type(fetcher).setup(fetcher, self.loaders.serve(combined))
            return fetcher

        with ExitStack() as patches:
            wrap_method(patches, self._module, "_process_dataloader", process)
            wrap_method(patches, self._module, "_select_data_fetcher", select_fetcher)
            setup_data()

    def check_schedulers(self) -> None:
        """Call it before the loop's own `setup_data`, when only an estimate of the steps has made loaders."""
        combined, configs = self._loop._combined_loader, self._trainer.lr_scheduler_configs
        is_estimated = combined is not None and any(hasattr(each, "__len__") for each in combined.flattened)
        if self._kept and is_estimated and not all(can_keep_schedule(each.scheduler) for each in configs):
            raise ConfigError(
                f"{WITH_MIN_HOSTS}, and `estimated_stepping_batches` changes with it, so a LambdaLR could "
                "follow another schedule. Count the steps from `len(dataset)` and a fixed global batch size."
            )

    def layouts(self) -> Place | None:
        return self._kept.place() if self._kept else None

    def keep_layouts(self, saved: Place | None) -> None:
        """Have the loaders give the global batches that the run began with, and Lightning count them anew."""
        if self._kept and saved and saved != self._kept.place():
            self._kept.restore(saved)
            combined, self._loop._combined_loader = self._loop._combined_loader, None
            with mock.patch.object(self._module, "_request_dataloader", return_value=combined):
                self._loop.setup_data()
