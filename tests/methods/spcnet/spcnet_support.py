"""Helpers for SPC-Net's tests."""

import torch


def assert_same_value_and_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(actual)
    gradients = [
        torch.autograd.grad(output, inputs, direction, retain_graph=True, materialize_grads=True)
        for output in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)
