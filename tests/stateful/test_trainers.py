"""Short fits under other libraries' trainers, each against a plain functional loop."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import functional_reparam as fr
from tests.stateful.models import Blocks, flat, make_optimizer, start, train_purely

CHAIN = (fr.Mask(), fr.SpectralNorm(), fr.LoRA(2))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("where", ["inside", "around"])
def test_lightning_fits_saves_and_resumes(tmp_path, where):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def training_step(self, batch, index):
            loss = self.net(batch).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    def build():
        model = Blocks()
        originals, transforms = start(model, CHAIN)
        if where == "inside":
            task = Task(fr.as_module(model, fr.clone(originals), transforms))
        else:
            *parts, chains = [
                {f"net.{key}": value for key, value in part.items()}
                for part in (*fr.clone(originals), transforms)
            ]
            task = fr.as_module(Task(model), parts, chains)
        return task, (model, originals, transforms)

    def fit(task, epochs, **options):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            default_root_dir=tmp_path,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(task, torch.utils.data.DataLoader(batches, batch_size=None), **options)
        return trainer

    batches = list(torch.randn(2, 5, 6))
    task, pure = build()
    fit(task, 1).save_checkpoint(tmp_path / "last.ckpt")
    task, _ = build()
    fit(task, 2, ckpt_path=tmp_path / "last.ckpt")
    assert_close(dict(task.net.state_dict()), train_purely(*pure, batches * 2))


def language_model(family):
    transformers = pytest.importorskip("transformers")
    common = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    if family == "gpt2":
        still = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        config = transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2, **common, **still)
        model = transformers.GPT2LMHeadModel(config)
        return model, *start(model, CHAIN, ["lm_head.weight", *fr.select(model, "*c_fc.weight")])
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, tie_word_embeddings=True, **sizes, **common
    )
    model = transformers.LlamaForCausalLM(config)
    return model, *start(model, fr.LoRA(2), fr.select(model, "*_proj.weight"))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_transformers_model_keeps_its_methods(family):
    model, originals, transforms = language_model(family)
    net = fr.as_module(model.eval(), originals, transforms)
    plain, tokens = fr.materialize(model, originals, transforms), torch.randint(1, 20, (2, 4))
    net.tie_weights()
    assert net.state_dict().keys() == flat(originals).keys()
    assert net.config.vocab_size == 20 and net.config is not model.config
    assert_close(net.get_output_embeddings().weight, plain.lm_head.weight)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    assert_close(net.generate(tokens, **options).logits, plain.generate(tokens, **options).logits)
    hidden = [module(tokens, output_hidden_states=True).hidden_states for module in (net, plain)]
    assert_close(*hidden)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_transformers_trainer_fits_saves_and_resumes(tmp_path, family):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    model, (params, buffers), transforms = language_model(family)
    tokens = torch.randint(1, 20, (4, 6))
    # No token predicts the first, which Trainer would still count for some models.
    labels = tokens.index_fill(1, torch.tensor(0), -100)
    rows = [{"input_ids": tokens[i], "labels": labels[i], "unused": "text"} for i in range(4)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        use_cpu=True,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        gradient_checkpointing=True,
        report_to="none",
        disable_tqdm=True,
    )

    def fit(originals, checkpoint):
        net = fr.as_module(model, originals, transforms)
        trainer = transformers.Trainer(net, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train(resume_from_checkpoint=checkpoint)
        return dict(net.state_dict()), trainer.evaluate()["eval_loss"]

    whole = fit(fr.clone((params, buffers)), None)
    resumed = fit(fr.apply(torch.zeros_like, (params, buffers)), str(tmp_path / "checkpoint-2"))

    pure = fr.reparametrize(model, (params, buffers), transforms, return_updates=True)
    optimizer = torch.optim.Adam(params.values(), 0.01, eps=1e-3)
    for _ in range(4):
        optimizer.zero_grad()
        output, updates = pure(tokens, labels=labels)
        output.loss.backward()
        buffers |= updates
        optimizer.step()
    plain = fr.materialize(model, (params, buffers), transforms).eval()
    expected = (params | buffers, plain(tokens, labels=labels).loss.item())
    assert_close(whole, expected, rtol=1e-4, atol=1e-5)
    assert_close(resumed, expected, rtol=1e-4, atol=1e-5)


def test_torchopt_steps_on_the_originals_that_it_hands_back():
    torchopt = pytest.importorskip("torchopt")
    model, batches = Blocks(), torch.randn(3, 5, 6)
    originals, transforms = start(model, CHAIN)
    net = fr.as_module(model, fr.clone(originals), transforms)
    params, buffers = net.originals()
    optimizer = torchopt.adam(0.01)
    state = optimizer.init(params)

    def loss(params, buffers, x):
        call = fr.reparametrize(model, (params, buffers), transforms, return_updates=True)
        output, updates = call(x)
        return nn.functional.mse_loss(output, torch.zeros_like(output)), updates

    for x in batches:
        grads, updates = torch.func.grad(loss, has_aux=True)(params, buffers, x)
        steps, state = optimizer.update(grads, state, inplace=False)
        params, buffers = torchopt.apply_updates(params, steps, inplace=False), buffers | updates
    net.load_state_dict(params | buffers)
    adam = functools.partial(torch.optim.Adam, lr=0.01)
    assert_close(dict(net.state_dict()), train_purely(model, originals, transforms, batches, adam))
