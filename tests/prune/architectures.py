"""Tiny models of many kinds. Each entry makes the model, and an input of a given size."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F


def convolution(inputs, outputs, size=3, **options):
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class DenseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 6, 3), nn.Linear(18, 5)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(n), nn.ReLU(), nn.Conv2d(n, 4, 3, padding=1))
            for n in (6, 10, 14)
        )

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(4, 8), nn.PReLU(8))
        self.middle = nn.Sequential(
            nn.MaxPool2d(2), convolution(8, 12), convolution(12, 12, groups=4)
        )
        self.up, self.head = nn.ConvTranspose2d(12, 6, 2, 2), nn.Conv2d(14, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        return F.interpolate(
            self.head(torch.cat([skip, self.up(self.middle(skip))], 1)), scale_factor=2
        )


class Yolo(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = convolution(3, 12, 1), convolution(24, 8, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(convolution(6, 5), convolution(5, 6)) for _ in range(2)
        )
        self.head, self.extra = nn.Conv2d(16, 3, 1), nn.Conv2d(8, 1, 1)

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        parts.extend(parts[-1] + block(parts[-1]) for block in self.blocks)
        x = self.last(torch.cat(parts, 1))
        output = self.head(torch.cat([x, F.max_pool2d(x, 3, 1, 1)], 1))
        return output + self.extra(x) if self.training else output


class Recurrent(nn.Module):
    def __init__(self, kind, width, **options):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 6), nn.Linear(width, 20)
        self.rnn = kind(6, 8, 2, batch_first=True, dropout=0.2, **options)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0])


class Fused(nn.Module):
    """Attention by hand, with as many heads as each has entries."""

    def __init__(self):
        super().__init__()
        self.heads, self.head_dim = 4, 4
        self.embed, self.norm = nn.Embedding(20, 10), nn.RMSNorm(10)
        self.qkv, self.out = nn.Linear(10, 48), nn.Linear(16, 3)

    def forward(self, ids):
        x = self.qkv(self.norm(self.embed(ids)))
        q, k, v = x.reshape(len(ids), -1, 3, self.heads, self.head_dim).permute(2, 0, 3, 1, 4)
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1)
        return self.out((scores @ v).transpose(1, 2).flatten(2))


class Attending(nn.Module):
    """torch's own attention: to itself, and to keys and values of another width."""

    def __init__(self):
        super().__init__()
        self.embed, self.memory = nn.Embedding(20, 12), nn.Embedding(20, 5)
        self.inner = nn.MultiheadAttention(12, 4, 0.1, add_bias_kv=True, batch_first=True)
        self.cross = nn.MultiheadAttention(12, 4, kdim=5, vdim=5, batch_first=True)
        self.norm, self.head = nn.RMSNorm(12), nn.Linear(12, 3)

    def forward(self, ids):
        x, memory = self.embed(ids), self.memory(ids[:, 1:])
        x = self.norm(x + self.inner(x, x, x, key_padding_mask=ids == 3)[0])
        return self.head(x + self.cross(x, memory, memory, need_weights=False)[0])


def lenet():
    features = [convolution(3, 6), nn.AdaptiveMaxPool2d(3), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(54, 10), nn.Sigmoid(), nn.Dropout(), nn.Linear(10, 2))


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    return nn.Sequential(nn.Embedding(20, 8), nn.TransformerEncoder(layer, 2), nn.Linear(8, 3))


def images(size):
    return {"pixel_values": torch.randn(size, 3, 16 * size, 16 * size)}


def fixed_images(size):
    return {"pixel_values": torch.randn(size, 3, 16, 16)}


def pixels(size):
    return torch.randn(size, 3, 4 * size, 6 * size)


def ids(size):
    return torch.randint(3, 20, (size, 3 * size + 1))


def text(size):
    mask = torch.ones_like(ids(size))
    mask[0, -1] = 0
    return {"input_ids": ids(size), "attention_mask": mask}


def pairs(size):
    return text(size) | {"decoder_input_ids": ids(size)[:, 1:]}


def of(kind, **options):
    return lambda: kind(kind.config_class(**options))


SIZES = {
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = SIZES | {"vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 6}
EXPERTS = GROUPED | {"hidden_size": 16, "intermediate_size": 32, "num_local_experts": 3}
STAGES = {"hidden_sizes": [8, 16], "depths": [2, 1]}
T5 = {"vocab_size": 20, "d_model": 12, "d_kv": 4, "d_ff": 10, "num_layers": 2, "num_heads": 4}

# Each also has the number of its groups.
MODELS = {
    "resnet": (of(hf.ResNetForImageClassification, embedding_size=6, **STAGES), images, 9),
    "mobilenet": (of(hf.MobileNetV2ForImageClassification, depth_multiplier=0.1), images, 25),
    "convnext": (of(hf.ConvNextForImageClassification, num_stages=2, **STAGES), images, 3),
    "vit": (
        of(hf.ViTForImageClassification, image_size=16, patch_size=8, **SIZES),
        fixed_images,
        4,
    ),
    "bert": (of(hf.BertForSequenceClassification, **TEXT), text, 5),
    "gpt2": (
        of(
            hf.GPT2LMHeadModel,
            vocab_size=20,
            n_embd=24,
            n_layer=2,
            n_head=4,
            bos_token_id=1,
            eos_token_id=2,
        ),
        text,
        4,
    ),
    "llama": (of(hf.LlamaForCausalLM, **GROUPED), text, 5),
    "eager llama": (of(hf.LlamaForCausalLM, attn_implementation="eager", **GROUPED), text, 5),
    "phi3": (of(hf.Phi3ForCausalLM, **TEXT), text, 5),
    **{
        f"{way} experts": (
            of(
                hf.MixtralForCausalLM,
                experts_implementation=way,
                **EXPERTS | {"num_hidden_layers": 1},
            ),
            text,
            3,
        )
        for way in ("eager", "batched_mm", "grouped_mm")
    },
    "t5": (of(hf.T5ForConditionalGeneration, **T5), pairs, 7),
    "densenet": (DenseNet, pixels, 4),
    "unet": (UNet, pixels, 3),
    "yolo": (Yolo, pixels, 4),
    "lenet": (lenet, pixels, 2),
    "encoder": (encoder, ids, 2),
    "attending": (Attending, ids, 2),
    "fused": (Fused, ids, 2),
    "lstm": (lambda: Recurrent(nn.LSTM, 16, bidirectional=True), ids, 2),
    "projected lstm": (lambda: Recurrent(nn.LSTM, 5, proj_size=5), ids, 3),
    "gru": (lambda: Recurrent(nn.GRU, 8), ids, 2),
}


def shaken(make):
    """With random biases and statistics, since zeros and ones hide wrong slicing."""
    model = make().eval()
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 1.5)
            elif isinstance(tensor, nn.Parameter) or name.endswith("running_mean"):
                tensor += torch.randn_like(tensor) * (
                    0.2 if tensor.ndim < 2 else tensor[0].numel() ** -0.5
                )
    return model
