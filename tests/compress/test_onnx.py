"""Packed models in onnxruntime."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr


@pytest.mark.filterwarnings("ignore")
def test_a_packed_model_runs_in_onnxruntime_and_stays_small(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")  # It has no build for Python 3.15.
    layers = [nn.Linear(384, 384) for _ in range(3)]
    model, file = nn.Sequential(nn.Embedding(384, 384), *layers).eval(), tmp_path / "net.onnx"
    transforms = {
        "0.weight": fr.Quantize(4),
        "1.weight": (fr.Quantize(3, affine=True, per=100), fr.LoRA(2, init="pissa")),
        "2.weight": fr.Quantize(9, per="tensor"),
        "3.weight": fr.Mask(),
    }
    params, buffers = fr.init(model, transforms)
    buffers["3.weight_mask"] = torch.rand(384, 384) < 0.05
    packed = fr.compress.pack(model, (params, buffers), transforms)
    net = fr.as_module(model, *packed)
    options = {"dynamic_shapes": [{0: "batch"}], "external_data": False, "verbose": False}
    torch.onnx.export(net, (torch.tensor([1, 2]),), file, input_names=["ids"], **options)

    ids = torch.tensor([5, 383, 0])
    (output,) = onnxruntime.InferenceSession(file).run(None, {"ids": ids.numpy()})
    expected = fr.materialize(model, (params, buffers), transforms)(ids)
    assert_close(torch.from_numpy(output), expected)
    # Any one weight that was written out in full would add a sixth or more.
    assert file.stat().st_size < 0.33 * sum(each.nbytes for each in model.parameters())
