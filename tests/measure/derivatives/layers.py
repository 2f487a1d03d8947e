"""torch's stock layers and functional forms, each with the shapes of its inputs."""

import torch
from torch import nn
from torch.nn import functional as F


class Calls(nn.Module):
    """A user's class that calls a function on its inputs, then on parameters of these shapes."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.own = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, *inputs):
        return self.function(*inputs, *self.own)


class Around(nn.Module):
    """Prepares a layer's arguments: those that are integers, or must lie in a range."""

    def __init__(self, layer, prepare):
        super().__init__()
        self.layer, self.prepare = layer, prepare

    def forward(self, *inputs):
        return self.prepare(self.layer, *inputs)


ROWS, LINE, IMAGE, VOLUME = (3, 4), (2, 4, 5), (2, 4, 4, 4), (2, 2, 4, 4, 4)
BY_RANK = {1: LINE, 2: IMAGE, 3: VOLUME}
HEADS = (2, 2, 3, 4)
CLASSES, SIGNS = torch.tensor([1, 0, 3]), torch.tensor([1.0, -1.0, 1.0]).double()
TOKENS = torch.tensor([[1, 0, 3], [2, 2, 4]])
PADDING = torch.tensor([[False, False, True], [False, False, False]])
LAYERS = {}


def add(name, layer, *shapes):
    """`layer` makes the module."""
    LAYERS[name] = layer, shapes


def stock(name, shapes, *args, call=None, mode="train", **kwargs):
    def layer():
        module = getattr(nn, name)(*args, **kwargs).train(mode == "train")
        return module if call is None else Around(module, call)

    options = [f"{key}={value}" for key, value in kwargs.items()] + ["eval"] * (mode == "eval")
    add(f"{name}({', '.join(options)})" if options else name, layer, *shapes)


def function(name, call, shapes, *own):
    add(name, lambda: Calls(call, *own), *shapes)


stock("Linear", [ROWS], 4, 3)
stock("Bilinear", [ROWS, ROWS], 4, 4, 2)
stock("Embedding", [(3,)], 5, 3, call=lambda m, x: m(TOKENS) * x)
for kind in ("sum", "mean", "max"):
    add(
        f"EmbeddingBag({kind})",
        lambda kind=kind: Around(nn.EmbeddingBag(5, 3, mode=kind), lambda m, x: m(TOKENS) * x),
        (3,),
    )
stock(
    "EmbeddingBag",
    [(6,)],
    *(5, 3, None, 2.0, False, "sum"),
    padding_idx=2,
    call=lambda m, x: m(TOKENS.flatten(), torch.tensor([0, 2, 2]), x),
)

# Norms.
for rank, shape in BY_RANK.items():
    stock(f"BatchNorm{rank}d", [shape], shape[1])
    stock(f"InstanceNorm{rank}d", [shape], shape[1], affine=True)
stock("BatchNorm1d", [ROWS], 4, affine=False, track_running_stats=False)
stock("BatchNorm2d", [IMAGE], 4, mode="eval")
stock("InstanceNorm1d", [LINE], 4)
stock("InstanceNorm1d", [LINE], 4, affine=True, track_running_stats=True)
stock("InstanceNorm1d", [LINE], 4, affine=True, track_running_stats=True, mode="eval")
stock("LayerNorm", [LINE], (4, 5))
stock("LayerNorm", [LINE], 5, bias=False)
stock("LayerNorm", [LINE], 5, elementwise_affine=False)
stock("GroupNorm", [IMAGE], 2, 4)
stock("GroupNorm", [LINE], 2, 4, affine=False)
stock("RMSNorm", [LINE], 5)
stock("LocalResponseNorm", [IMAGE], 2)
function("F.layer_norm", lambda x, w, b: F.layer_norm(x, [5], w, b), [LINE], 5, 5)
function("F.batch_norm", lambda x, w: F.batch_norm(x, None, None, w, training=True), [LINE], 4)
function("F.group_norm", lambda x, w: F.group_norm(x, 2, w), [LINE], 4)
function("F.instance_norm", lambda x, b: F.instance_norm(x, bias=b), [LINE], 4)
function("F.normalize", F.normalize, [ROWS])
function("torch.layer_norm", lambda x, w: torch.layer_norm(x, [5], w), [LINE], 5)
function("torch.group_norm", lambda x, w, b: torch.group_norm(x, 2, w, b), [LINE], 4, 4)
for name in ("batch_norm", "instance_norm"):
    kernel = getattr(torch, name)
    function(
        f"torch.{name}",
        lambda x, w, b, kernel=kernel: kernel(x, w, b, None, None, True, 0.1, 1e-5, False),
        *([LINE], 4, 4),
    )
add("weight_norm", lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), ROWS)

# Attention.
attend, small = (
    F.scaled_dot_product_attention,
    {"dropout": 0.0, "batch_first": True, "activation": "gelu"},
)
function("F.sdpa", attend, [HEADS, HEADS], HEADS)
function("F.sdpa(causal)", lambda *a: attend(*a, is_causal=True, scale=0.3), [HEADS] * 3)
function("F.sdpa(bias)", attend, [HEADS] * 3, (3, 3))
function("F.sdpa(mask)", lambda *a: attend(*a, ~PADDING[:, None, None]), [HEADS] * 3)
function("F.sdpa(gqa)", lambda *a: attend(*a, enable_gqa=True), [(2, 4, 3, 4), HEADS, HEADS])
stock("MultiheadAttention", [(2, 3, 4)] * 3, 4, 2)
for mode in ("train", "eval"):
    stock(
        *("MultiheadAttention", [(2, 3, 4)], 4, 2),
        batch_first=True,
        mode=mode,
        call=lambda m, x: m(x, x, x, PADDING, need_weights=False),
    )
    stock("TransformerEncoderLayer", [(2, 3, 4)], 4, 2, 4, mode=mode, **small)
stock("TransformerDecoderLayer", [(2, 3, 4)] * 2, 4, 2, 4, **small)

# Convolutions, pooling, padding and resampling.
for rank, shape in BY_RANK.items():
    stock(f"Conv{rank}d", [shape], shape[1], 2, 3, padding=1)
    stock(f"ConvTranspose{rank}d", [shape], shape[1], 2, 2, stride=2)
    for name in ("MaxPool", "AvgPool"):
        stock(f"{name}{rank}d", [shape], 2)
        stock(f"Adaptive{name}{rank}d", [shape], 3)
    stock(f"LPPool{rank}d", [shape], 2, 2)
    pool = getattr(F, f"max_pool{rank}d_with_indices")
    stock(f"MaxUnpool{rank}d", [shape], 2, call=lambda m, x, pool=pool: m(*pool(x, 2)))
    for name in ("Reflection", "Replication", "Circular", "Zero"):
        stock(f"{name}Pad{rank}d", [shape], 1)
stock("Conv2d", [IMAGE], 4, 4, 2, groups=2, stride=2, bias=False)
stock("Conv2d", [IMAGE], 4, 2, 2, dilation=2, padding="same", padding_mode="reflect")
stock("MaxPool2d", [IMAGE], 3, stride=2, padding=1, ceil_mode=True)
stock("AdaptiveAvgPool2d", [IMAGE], output_size=1)
for rank in (2, 3):
    draws = torch.linspace(0.1, 0.9, 2 * BY_RANK[rank][1] * rank).view(2, -1, rank).double()
    stock(f"FractionalMaxPool{rank}d", [BY_RANK[rank]], 2, 2, None, False, draws)
for kind, rank in {"nearest": 2, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.items():
    add(f"Upsample({kind})", lambda kind=kind: nn.Upsample(5, mode=kind), BY_RANK[rank])
stock("PixelShuffle", [IMAGE], 2)
stock("PixelUnshuffle", [IMAGE], 2)
stock("ChannelShuffle", [IMAGE], 2)
stock("Unfold", [IMAGE], 2)
stock("Fold", [(2, 4, 4)], 3, 2)
stock("CosineSimilarity", [ROWS, ROWS])
stock("PairwiseDistance", [ROWS, ROWS])

# Activations.
for name in nn.modules.activation.__all__:
    if name not in ("MultiheadAttention", "Threshold", "RReLU", "Softmax2d"):
        along = {"dim": 1} if name in ("Softmax", "Softmin", "LogSoftmax") else {}
        stock(name, [ROWS], call=lambda m, x: m(2 * x), **along)
for name in ("ReLU", "SiLU", "Mish", "ELU", "SELU", "CELU", "Hardswish", "Hardsigmoid"):
    stock(name, [ROWS], inplace=True, call=lambda m, x: m(2 * x))
stock("Threshold", [ROWS], 0.1, 2.0)
stock("RReLU", [ROWS], mode="eval")
stock("Softmax2d", [IMAGE])
stock("GELU", [ROWS], approximate="tanh")
stock("PReLU", [LINE], num_parameters=4)

# Losses.
for name in ("L1Loss", "MSELoss", "SmoothL1Loss", "HuberLoss", "PoissonNLLLoss"):
    stock(name, [ROWS, ROWS])
stock("CrossEntropyLoss", [ROWS], call=lambda m, x: m(x, CLASSES))
stock(
    "CrossEntropyLoss", [ROWS], label_smoothing=0.1, ignore_index=0, call=lambda m, x: m(x, CLASSES)
)
stock("CrossEntropyLoss", [ROWS, ROWS], reduction="sum", call=lambda m, x, y: m(x, y.softmax(1)))
stock("NLLLoss", [ROWS], SIGNS.new_tensor([1, 2, 3, 4]), call=lambda m, x: m(x, CLASSES))
stock("NLLLoss", [(3, 4, 1, 1)], reduction="sum", call=lambda m, x: m(x, CLASSES.view(3, 1, 1)))
stock("BCELoss", [ROWS, ROWS], call=lambda m, x, y: m(x.sigmoid(), y.sigmoid()))
stock("BCEWithLogitsLoss", [ROWS, ROWS], call=lambda m, x, y: m(x, y.sigmoid()))
stock("KLDivLoss", [ROWS, ROWS], reduction="batchmean", call=lambda m, x, y: m(x, y.softmax(1)))
stock("GaussianNLLLoss", [ROWS, ROWS], call=lambda m, x, y: m(x, y, 0.5))
stock("SoftMarginLoss", [(3,)], call=lambda m, x: m(x, SIGNS))
stock("HingeEmbeddingLoss", [(3,)], call=lambda m, x: m(x, SIGNS))
stock("MarginRankingLoss", [(3,), (3,)], 2.0, call=lambda m, x, y: m(x, y, SIGNS))
stock("CosineEmbeddingLoss", [ROWS, ROWS], call=lambda m, x, y: m(x, y, SIGNS))
stock("TripletMarginLoss", [ROWS] * 3)
stock("TripletMarginWithDistanceLoss", [ROWS] * 3)
stock("MultiMarginLoss", [ROWS], p=2, call=lambda m, x: m(x, CLASSES))
stock("MultiLabelMarginLoss", [(2, 5)], call=lambda m, x: m(x[:, :3], TOKENS % 4 - 1))
stock("MultiLabelSoftMarginLoss", [ROWS, ROWS], call=lambda m, x, y: m(x, y.sigmoid()))
stock("CTCLoss", [(4, 2, 5)], call=lambda m, x: m(x.log_softmax(2), TOKENS[:, ::2], [4, 3], [2, 1]))

# Recurrent layers.
for name in ("RNN", "GRU", "LSTM"):
    stock(name, [(2, 2, 4)], 4, 3)
    stock(f"{name}Cell", [ROWS], 4, 3)
stock("LSTM", [(2, 2, 4)], 4, 3, proj_size=2, bidirectional=True)
