"""A transform that several tests of the originals use."""

import functional_reparam as fr


class Shift(fr.Transform):
    """An adapter: its own tensor trains even over a frozen weight."""

    def fields(self, ctx):
        return {"shift": fr.Field(ctx.shape, "trainable")}

    def init(self, weight, ctx):
        return weight, {"shift": ctx.randn(ctx.shape, weight)}

    def forward(self, x, own, ctx):
        return x + own["shift"]
