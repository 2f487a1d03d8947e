"""A `Pruner` as a callback of Lightning. Only `Pruner.for_lightning` imports this file."""

from typing import Any

from lightning.pytorch import Callback


class LightningPruner(Callback):  # type: ignore[misc]
    def __init__(self, pruner: Any) -> None:
        self.pruner = pruner
        self._begun: int | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._begun = None
        if any(getattr(callback, "_use_buffers", False) for callback in trainer.callbacks):
            raise ValueError(
                "A weight-averaging callback averages buffers. It would never turn an entry of a "
                "bool mask off, so the run would end dense, and it inflates a spectral norm. Give "
                "it use_buffers=False."
            )

    def on_train_batch_start(self, trainer: Any, module: Any, *args: Any) -> None:
        if self._begun is None:  # Several batches may add up to one step.
            self._begun = trainer.global_step
            self.pruner._begin(self.pruner._owner(module), trainer.global_step)

    def on_train_batch_end(self, trainer: Any, module: Any, *args: Any) -> None:
        if self._begun is not None and trainer.global_step > self._begun:
            # With several optimizers, the count moves by more than one.
            for done in range(self._begun + 1, trainer.global_step + 1):
                self.pruner._end(self.pruner._owner(module), trainer.optimizers, done)
            self._begun = None
