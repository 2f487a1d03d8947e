"""Writes into a layer's weight, in a file of their own."""

import torch


def limit(layer):
    layer.weight.data.clamp_(-0.01, 0.01)


def zero_a_row(layer):
    with torch.no_grad():
        layer.weight.T[:, 1].zero_()


def through_an_earlier_view(layer):
    rows = layer.weight.detach().unbind()
    layer.weight.data.mul_(2)
    rows[0].add_(rows[1])


def set_data(layer):
    layer.weight.data = layer.weight.data.sign()


def initialise(layer):
    torch.nn.init.constant_(layer.weight, 0.5)


def into_out(layer):
    torch.tanh(layer.weight.detach(), out=layer.weight.detach())
