"""A generator for each member, and what `vmap` leaves of the global generators."""

import random
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import functional_reparam as fr
from tests.func.helpers import SIGNS, branching, counted

vmap = fr.func.vmap
ROWS = SIGNS[:, None, None] * torch.arange(1.0, 26).view(5, 5)
LSTM = nn.LSTM(5, 5, 2, dropout=0.5)
DRAWS = {
    "dropout": F.dropout,
    "channels": lambda x: F.dropout1d(x),
    "alpha dropout": lambda x: F.alpha_dropout(x, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(x / 9, x / 9, x, dropout_p=0.5),
    "between recurrent layers": lambda x: LSTM(x)[0],
    "like": lambda x: torch.randn_like(x) + torch.rand(5),
    "in place": lambda x: torch.empty_like(x).exponential_(),
    "into a blank": lambda x: x + torch.empty(5).uniform_(),
    "permutation": lambda x: x[torch.randperm(5)],
    "multinomial": lambda x: x.abs().multinomial(2),
    "distribution": lambda x: torch.distributions.Beta(x.abs(), 2.0).rsample(),
    "gumbel": lambda x: F.gumbel_softmax(x / 9),
    "after a split": lambda x: F.dropout(branching(F.dropout(x))),
    "a seed of its own": lambda x: x + torch.rand((), generator=torch.manual_seed(7)),
}


def seeded(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


@pytest.mark.filterwarnings("ignore:fr.func.vmap ran as a loop")
@pytest.mark.parametrize("chunk_size", [None, 2, 1])
@pytest.mark.parametrize("name", DRAWS)
def test_a_member_gets_its_plain_seeded_run(name, chunk_size):
    expected, next_draws = [], []
    for seed, row in enumerate(ROWS):
        torch.manual_seed(seed)
        expected.append(DRAWS[name](row))
        next_draws.append(torch.rand(()))
    generators, before = seeded(*range(5)), torch.get_rng_state()
    found = vmap(DRAWS[name], randomness=generators, chunk_size=chunk_size)(ROWS)
    assert_close(found, torch.stack(expected))
    assert_close([torch.rand((), generator=each) for each in generators], next_draws)
    assert torch.equal(torch.get_rng_state(), before)


def test_members_with_dropout_run_together():
    f = counted(lambda x: F.dropout(x) + torch.randn(5))
    vmap(f, randomness=seeded(*range(5)))(ROWS)
    assert f.calls == 1


@pytest.mark.parametrize("f", [lambda x: F.dropout(x.T), lambda x: F.rrelu(x, training=True)])
def test_one_member_is_run_again_by_its_generator(f):
    together = vmap(f, 1, randomness=seeded(*range(5)))(ROWS.transpose(0, 1))
    assert_close(vmap(f, randomness=seeded(3))(ROWS[3:4].clone())[0], together[3])


@pytest.mark.parametrize(
    ("generators", "words"),
    [
        (seeded(0, 1), "2 generators, but there are 5 members"),
        (seeded(0) * 5, r"randomness\[1\] is an earlier one"),
        (list(range(5)), "entry 0 is"),
        (torch.Generator(), "a list with a generator for each member"),
    ],
)
def test_bad_generators(generators, words):
    with pytest.raises((ValueError, TypeError), match=words):
        vmap(F.dropout, randomness=generators)(ROWS)


def test_the_same_draw_reaches_a_member_that_is_left_over():
    found = vmap(lambda x: F.dropout(x.T), randomness="same", chunk_size=2)(torch.ones(3, 5, 6))
    assert torch.equal(found[2], found[0])


def test_later_draws_do_not_repeat_those_of_any_group():
    mapped = vmap(lambda n: F.pad(torch.rand(int(n)), (0, 9 - int(n))), randomness="same")
    found = mapped(torch.tensor([9, 1]))
    assert not torch.isin(torch.rand(8), found).any()


@pytest.mark.filterwarnings("ignore:fr.func.vmap ran as a loop")
@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand(()).item()])
def test_the_draws_of_another_thread_are_not_taken_back(draw):
    drawn, asked, answered = [], threading.Semaphore(0), threading.Semaphore(0)

    def loader():
        while asked.acquire(timeout=0.5):
            drawn.append(draw())
            answered.release()

    def f(x):
        asked.release()
        answered.acquire()
        return branching(x)

    thread = threading.Thread(target=loader)
    thread.start()
    vmap(f)(ROWS)
    thread.join()
    assert len(set(drawn)) == len(drawn) > 1


@pytest.mark.filterwarnings("ignore:fr.func.vmap ran as a loop")
@pytest.mark.parametrize("in_force", [0, 5])
def test_members_that_set_one_seed_each_draw_from_its_start(in_force):
    def run(seed):
        torch.manual_seed(int(seed))
        return F.dropout(torch.ones(64))

    seeds = torch.tensor([0, 0, 1, 1])
    expected = torch.stack(list(map(run, seeds)))
    torch.manual_seed(in_force)
    assert_close(vmap(run, randomness="different")(seeds), expected)


def test_different_draws_are_torchs_and_keep_the_seed():
    torch.manual_seed(3)
    found = vmap(F.dropout, randomness="different")(ROWS), torch.rand(()), torch.initial_seed()
    torch.manual_seed(3)
    assert_close(found, (torch.vmap(F.dropout, randomness="different")(ROWS), torch.rand(()), 3))


@pytest.mark.parametrize("remat", [(), "0"])
@pytest.mark.parametrize(
    "chain", [fr.Dropout(0.5), fr.Gaussian(), fr.LoRA(2, dropout=0.5)], ids=repr
)
def test_random_transforms_draw_from_the_members_generator(chain, remat):
    model, transforms = nn.Sequential(nn.Linear(5, 5), nn.Dropout()), {"0.weight": chain}
    params, buffers = fr.init(model, transforms)
    params = fr.apply(torch.randn_like, params)

    def loss(params, x):
        return (
            fr.reparametrize(model, (params, buffers), transforms, remat=remat)(x / 9).sin().sum()
        )

    expected = []
    for seed, row in enumerate(ROWS):
        torch.manual_seed(seed)
        expected.append(torch.autograd.grad(loss(params, row), list(params.values())))
    found = vmap(torch.func.grad(loss), (None, 0), randomness=seeded(*range(5)))(params, ROWS)
    assert_close(list(found.values()), fr.stack(expected), atol=1e-4, rtol=1e-3)
