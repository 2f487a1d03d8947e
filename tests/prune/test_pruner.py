"""The `Pruner` against the functions that it combines, in a plain loop and under trainers."""

import lightning
import pytest
import torch
import transformers as hf
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import functional_reparam as fr
from functional_reparam import prune
from tests.compress.helpers import SMALL
from tests.stateful.models import Blocks, matrices, train

pytestmark = pytest.mark.filterwarnings("ignore")
BATCHES = torch.randn(8, 5, 6, generator=torch.Generator().manual_seed(1))
either = pytest.mark.parametrize("share", [0.0, 0.5], ids=["gradual", "rigl"])


def built(share, model=None, names=None, chain=None):
    model = model or Blocks()
    transforms = dict.fromkeys(names or matrices(model), chain or fr.Mask())
    net = fr.as_module(model, fr.init(model, transforms), transforms)
    return net, prune.Pruner(model, transforms, 0.75, end=6, every=2, regrow=share)


def adam(net):
    return torch.optim.Adam(net.parameters(), 0.01)


def looped(net, pruner, after=lambda: None):
    optimizer = adam(net)
    for step, batch in enumerate(BATCHES):
        with pruner.step(net, optimizer, step):
            train(net, [batch], optimizer)
        after()
    return dict(net.state_dict())


@either
def test_a_loop_equals_the_functions(share):
    model = Blocks()
    transforms = dict.fromkeys(matrices(model), fr.Mask())
    params, buffers = originals = fr.init(model, transforms)
    three, optimizer = (model, originals, transforms), torch.optim.Adam(params.values(), 0.01)
    buffers |= prune.masks(*three, 0.75 if share else 0.0)
    for done, batch in enumerate(BATCHES, 1):
        scores = prune.gradient_scores(
            *three, [batch], lambda f, x: f(x).square().mean(), progress=False
        )
        train(fr.reparametrize(*three), [batch], optimizer)
        if share and done in (2, 4):
            moved = prune.cosine_schedule(done, share, end=6)
            (_, masks), grown = prune.regrow(*three, moved, grow_scores=scores)
            buffers |= masks
            prune.reset_optimizer(optimizer, params, grown)
        elif not share and done in (2, 4, 6):
            buffers |= prune.masks(*three, prune.polynomial_schedule(done, 0.75, end=6))
    assert_close(looped(*built(share, model)), params | buffers)


class Task(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, index):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return adam(self.net)


def fitted(net, callbacks, batches, epochs=1, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, **quiet)
    trainer.fit(Task(net), torch.utils.data.DataLoader(batches, batch_size=None), **options)
    return trainer


@either
def test_lightning_resumes_bit_for_bit(share, tmp_path):
    model = Blocks()
    net, pruner = built(share, model)
    fitted(net, [pruner.for_lightning()], BATCHES[:3]).save_checkpoint(tmp_path / "last")
    net, pruner = built(share, model)
    fitted(net, [pruner.for_lightning()], BATCHES[3:], 2, ckpt_path=tmp_path / "last")
    assert_close(dict(net.state_dict()), looped(*built(share, model)), atol=0, rtol=0)


@either
@pytest.mark.parametrize("family", ["GPTNeoX", "Mixtral"])
def test_transformers_resumes_bit_for_bit(family, share, tmp_path):
    model = getattr(hf, f"{family}ForCausalLM")(getattr(hf, f"{family}Config")(**SMALL))
    names = [name for name, weight in model.named_parameters() if weight.ndim > 1]
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (32, 6))]
    options = {
        "use_cpu": True,
        "max_steps": 7,
        "save_steps": 3,
        "learning_rate": 0.01,
        "disable_tqdm": True,
    }
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}

    def fit(checkpoint):
        net, pruner = built(share, model, names)
        arguments = hf.TrainingArguments(tmp_path, report_to="none", **options)
        trainer = hf.Trainer(
            net, arguments, train_dataset=rows, callbacks=[pruner.for_transformers()]
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        return dict(net.state_dict())

    whole = fit(None)
    assert_close(fit(str(tmp_path / "checkpoint-3")), whole, atol=0, rtol=0)
    assert prune.sparsity({name: whole[f"{name}_mask"] for name in names}) == 0.75


def test_averaging_parameters_alone_keeps_masks_and_norms():
    net, pruner = built(0.0, chain=(fr.Mask(), fr.SpectralNorm(iterations=10)))
    average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=False)
    looped(net, pruner, lambda: average.update_parameters(net))
    weight = average.module.eval().stem.weight
    assert torch.equal(weight != 0, net.stem.weight_mask)
    assert torch.linalg.matrix_norm(weight, 2).item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_averaging_masks_that_change_is_refused(depth):
    net, pruner = built(0.0)
    whole = net
    for _ in range(depth):
        whole = torch.nn.Sequential(torch.nn.BatchNorm1d(2), whole)
    average = AveragedModel(whole, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    for _ in range(2):
        average.update_parameters(whole)
    with pytest.raises(ValueError, match=r"average the mask .*use_buffers=False"):
        looped(net, pruner, lambda: average.update_parameters(whole))


@pytest.mark.parametrize("as_parameter", [True, False])
def test_a_real_mask_is_not_averaged_either(as_parameter):
    layer, transforms = torch.nn.Linear(2, 2), {"weight": fr.Mask(real=True)}
    net = fr.as_module(
        layer, fr.init(layer, transforms), transforms, frozen_as_parameters=as_parameter
    )
    average = AveragedModel(net)
    average.update_parameters(net)
    net.load_originals({"weight_mask": torch.eye(2)})
    if as_parameter:
        with pytest.raises(ValueError, match="frozen_as_parameters=False"):
            average.update_parameters(net)
    else:
        average.update_parameters(net)
        assert torch.equal(average.module.weight != 0, torch.eye(2).bool())


def test_the_callback_notices_averaged_buffers():
    net, pruner = built(0.0)
    with pytest.raises(ValueError, match="use_buffers=False"):
        fitted(net, [pruner.for_lightning(), EMAWeightAveraging()], BATCHES)
    net, pruner = built(0.0)
    fitted(net, [pruner.for_lightning(), EMAWeightAveraging(use_buffers=False)], BATCHES)
    assert net.stem.weight.count_nonzero() == 9


def test_refusals():
    net, pruner = built(0.5)
    with pytest.raises(RuntimeError, match="gradients"), pruner.step(net, adam(net), 1):
        pass
    with pytest.raises(TypeError, match="as_module"), pruner.step(Blocks(), adam(net), 1):
        pass
    with pytest.raises(ValueError, match="fraction"):
        prune.Pruner(Blocks(), {}, 90, end=5)
