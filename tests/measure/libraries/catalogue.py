"""Small models from ten libraries. Each entry builds a model, and gives the arguments of a call."""

import functools

import torch
from torch import nn

MODELS = {}


def add(library, **builders):
    MODELS.update({f"{library} {name}": build for name, build in builders.items()})


def images(size=32, channels=3, dims=2):
    return torch.randn(2, channels, *[size] * dims)


def classifier(name, size=32, **options):
    import torchvision

    return torchvision.models.get_model(name, num_classes=4, **options), (images(size),)


def detector(name, size=64, **options):
    import torchvision

    model = torchvision.models.get_model(name, num_classes=3, weights_backbone=None, **options)
    boxes = torch.tensor([[4.0, 4, 40, 50]])
    target = {
        "boxes": boxes,
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, size, size).byte(),
    }
    return model, (list(images(size).sigmoid()), [target, target])


def swin_features():
    import torchvision
    from torchvision.models.feature_extraction import create_feature_extractor

    model = torchvision.models.SwinTransformer([4, 4], 8, [1, 1], [2, 2], [4, 4])
    return create_feature_extractor(model, ["features.1", "features.3"]), (images(),)


def vision_transformer():
    import torchvision

    return torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 16, num_classes=4), (images(),)


p = functools.partial
SMALL_IMAGES = {"min_size": 64, "max_size": 64}
add(
    "torchvision",
    resnet=p(classifier, "resnet18"),
    mobilenet=p(classifier, "mobilenet_v3_small"),
    shufflenet=p(classifier, "shufflenet_v2_x0_5"),
    squeezenet=p(classifier, "squeezenet1_1"),
    efficientnet=p(classifier, "efficientnet_b0"),
    mnasnet=p(classifier, "mnasnet0_5"),
    deeplab=p(classifier, "lraspp_mobilenet_v3_large", weights_backbone=None),
    vit=vision_transformer,
    swin_features=swin_features,
    faster_rcnn=p(detector, "fasterrcnn_mobilenet_v3_large_320_fpn", **SMALL_IMAGES),
    retinanet=p(detector, "retinanet_resnet50_fpn", **SMALL_IMAGES),
    fcos=p(detector, "fcos_resnet50_fpn", **SMALL_IMAGES),
    ssdlite=p(detector, "ssdlite320_mobilenet_v3_large"),
)


def from_timm(name, size=32, **options):
    import timm

    return timm.create_model(name, num_classes=4, **options), (images(size),)


add(
    "timm",
    levit=p(from_timm, "levit_128s", 64, img_size=64),
    convit=p(from_timm, "convit_tiny", img_size=32, depth=2, local_up_to_layer=1),
    convnext=p(from_timm, "convnext_atto", depths=(1, 1, 1, 1)),
    nfnet=p(from_timm, "test_nfnet"),
    efficientformer=p(from_timm, "efficientformerv2_s0", 64, img_size=64),
    tiny_vit=p(from_timm, "tiny_vit_5m_224", 64),
    beit=p(from_timm, "beit_base_patch16_224", img_size=32, depth=1, embed_dim=48),
    eva=p(from_timm, "eva02_tiny_patch14_224", 28, img_size=28, depth=2),
    mixer=p(from_timm, "mixer_s32_224", 64, img_size=64),
    repvit=p(from_timm, "repvit_m0_9"),
    xcit=p(from_timm, "xcit_nano_12_p16_224", depth=1),
    mobilevit=p(from_timm, "mobilevit_xxs", 64),
)


def diffusion(name, *args, **options):
    import diffusers

    return getattr(diffusers, name)(**options), tuple(make() for make in args)


WIDTHS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
LATENTS, STEPS = p(images, 8, 4), lambda: torch.tensor([3, 500])
add(
    "diffusers",
    unet=p(
        diffusion,
        "UNet2DModel",
        p(images, 8),
        STEPS,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **WIDTHS,
    ),
    conditional_unet=p(
        diffusion,
        "UNet2DConditionModel",
        LATENTS,
        STEPS,
        lambda: torch.randn(2, 3, 8),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        **WIDTHS,
    ),
    vae=p(diffusion, "AutoencoderKL", p(images, 8), block_out_channels=(8,), norm_num_groups=4),
    vq=p(diffusion, "VQModel", p(images, 8), block_out_channels=(8,), norm_num_groups=4),
    tiny_vae=p(diffusion, "AutoencoderTiny", p(images, 16)),
    dit=p(
        diffusion,
        "DiTTransformer2DModel",
        LATENTS,
        STEPS,
        lambda: torch.tensor([1, 2]),
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=1,
        sample_size=8,
    ),
)


def graph(name, *sizes, **options):
    from torch_geometric import nn as gnn

    edges = torch.tensor([[0, 1, 2, 3, 4, 0], [1, 2, 3, 4, 0, 2]])
    return getattr(gnn, name)(*sizes, **options), (torch.randn(5, 4), edges)


add(
    "torch_geometric",
    gcn=p(graph, "GCN", 4, 8, 2, norm="batch_norm"),
    sage=p(graph, "GraphSAGE", 4, 8, 2, jk="lstm"),
    gin=p(graph, "GIN", 4, 8, 2),
    gat=p(graph, "GAT", 4, 8, 2, heads=2, dropout=0.2),
    edge_cnn=p(graph, "EdgeCNN", 4, 8, 2),
    transformer=p(graph, "TransformerConv", 4, 8),
    cached_gcn=p(graph, "GCNConv", 4, 8, cached=True),
    gated=p(graph, "GatedGraphConv", 8, 2),
    chebyshev=p(graph, "ChebConv", 4, 8, 2),
)


def equivariant(name):
    from e3nn import nn as enn
    from e3nn import o3

    irreps = o3.Irreps("2x0e + 2x1o")
    x = irreps.randn(2, -1)
    return {
        "linear": lambda: (o3.Linear(irreps, irreps, biases=True), (x,)),
        "product": lambda: (o3.FullyConnectedTensorProduct(irreps, irreps, irreps), (x, x.sin())),
        "norm": lambda: (nn.Sequential(o3.Linear(irreps, irreps), enn.BatchNorm(irreps)), (x,)),
        "mlp": lambda: (enn.FullyConnectedNet([8, 8, 2], torch.tanh), (x,)),
    }[name]()


add("e3nn", **{name: p(equivariant, name) for name in ("linear", "product", "norm", "mlp")})


def flow(name):
    from nflows import flows, transforms

    made = {
        "maf": lambda: flows.MaskedAutoregressiveFlow(4, 8, 2, 1, batch_norm_between_layers=True),
        "realnvp": lambda: flows.SimpleRealNVP(4, 8, 2, 1),
        "cached_lu": lambda: transforms.LULinear(4, using_cache=True, identity_init=False),
        "svd": lambda: transforms.SVDLinear(4, 2, using_cache=True),
        "actnorm": lambda: transforms.ActNorm(4),
        "spline": lambda: transforms.MaskedPiecewiseRationalQuadraticAutoregressiveTransform(
            4, 8, tails="linear"
        ),
    }[name]()
    return made, (torch.randn(6, 4),), "log_prob" if isinstance(made, flows.Flow) else None


FLOWS = "maf", "realnvp", "cached_lu", "svd", "actnorm", "spline"
add("nflows", **{name: p(flow, name) for name in FLOWS})


def policy(name):
    from gymnasium import spaces
    from stable_baselines3 import dqn, ppo, sac, td3

    box, choice = spaces.Box(-1, 1, (4,)), spaces.Discrete(3)
    kind, actions, method, options = {
        "ppo": (ppo.MlpPolicy, box, None, {}),
        "discrete_ppo": (ppo.MlpPolicy, choice, None, {}),
        "sac": (sac.MlpPolicy, box, None, {}),
        "td3": (td3.MlpPolicy, box, None, {}),
        "dqn": (dqn.MlpPolicy, choice, "q_net", {}),
    }[name]
    return kind(box, actions, lambda _: 0.1, net_arch=[8], **options), (torch.randn(2, 4),), method


POLICIES = "ppo", "discrete_ppo", "sac", "td3", "dqn"
add("stable-baselines3", **{name: p(policy, name) for name in POLICIES})


def spiking(name):
    import snntorch
    from snntorch import surrogate

    options = {"alpha": 0.8} if name == "Synaptic" else {}
    neuron = getattr(snntorch, name)(beta=0.9, spike_grad=surrogate.atan(), **options)
    return nn.Sequential(nn.Linear(4, 4), neuron), (3 * torch.randn(2, 4),)


add("snntorch", leaky=p(spiking, "Leaky"), synaptic=p(spiking, "Synaptic"))


def medical(name, dims, *args, **options):
    from monai.networks import nets

    return getattr(nets, name)(*args, **options), (images(16, 1, dims),)


add(
    "monai",
    unet=p(medical, "UNet", 3, 3, 1, 2, (4, 8), (2,)),
    segresnet=p(medical, "SegResNet", 2, 2),
    attention_unet=p(medical, "AttentionUnet", 2, 2, 1, 2, (4, 8), (2,)),
    vit=p(medical, "ViT", 2, 1, 16, 8, 16, 16, 1, 2, spatial_dims=2),
)


def quantizer(name, **options):
    import vector_quantize_pytorch

    layer = getattr(vector_quantize_pytorch, name)(**options)
    return nn.Sequential(nn.Linear(8, 8), layer), (torch.randn(2, 5, 8),)


add(
    "vector-quantize",
    ema=p(quantizer, "VectorQuantize", dim=8, codebook_size=4),
    residual=p(quantizer, "ResidualVQ", dim=8, codebook_size=4, num_quantizers=2),
    fsq=p(quantizer, "FSQ", levels=[3, 3], dim=8),
)
