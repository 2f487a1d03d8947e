"""A `Pruner` as a callback of transformers. Only `Pruner.for_transformers` imports this file."""

from typing import Any

from transformers import TrainerCallback


class TransformersPruner(TrainerCallback):  # type: ignore[misc]
    def __init__(self, pruner: Any) -> None:
        self.pruner = pruner

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.pruner._begin(self.pruner._owner(objects["model"]), state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        net = self.pruner._owner(objects["model"])
        self.pruner._end(net, [objects["optimizer"]], state.global_step)
