"""What the transforms add to the loss."""

from torch import Tensor, nn

from .._base.autocast import without_autocast
from .._base.dicts import Originals, Transforms
from .._base.errors import describe
from .._base.protocol import Transform
from .._weights.chain import Chain
from .._weights.derive import Derivation
from .._weights.plan import bind


def penalties(module: nn.Module, originals: Originals, transforms: Transforms) -> dict[str, Tensor]:
    """Return, for each tensor whose links have a `penalty`, the differentiable sum of them.

    Each link is given its eval-mode input, so nothing is drawn and no state changes.

    Examples:
        >>> layer, transforms = nn.Linear(3, 2), {"weight": fr.Gaussian(prior_std=0.5)}
        >>> originals = fr.init(layer, transforms)
        >>> loss = fr.reparametrize(layer, originals, transforms)(torch.ones(3)).square().sum()
        >>> (loss + 1e-3 * sum(fr.penalties(layer, originals, transforms).values())).backward()
    """
    plan, tensors = bind(module, originals, transforms)
    derivation, found = Derivation(plan, tensors), {}
    for name, chain in (plan.chains | plan.nested).items():
        terms = _terms(chain, derivation)
        if terms:
            found[plan.given[name]] = sum(terms[1:], terms[0])
    return found


def _has_penalty(transform: Transform) -> bool:
    return type(transform).penalty is not Transform.penalty


def _terms(chain: Chain, derivation: Derivation) -> list[Tensor]:
    positions = [i for i, link in enumerate(chain.links) if _has_penalty(link.transform)]
    if not positions:
        return []
    given, ctx = derivation.given(chain), derivation.context(chain)

    def run() -> list[Tensor]:
        x, terms = chain.input(given), []
        for position, link in enumerate(chain.links[: positions[-1] + 1]):
            term = link.runs.penalty(x, link.own(given), ctx) if position in positions else None
            if term is not None and (not isinstance(term, Tensor) or term.ndim):
                came = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else describe(term)
                raise TypeError(
                    f"The penalty of {chain.title(link.transform)} must be a scalar tensor or "
                    f"None, not {came}."
                )
            terms += [] if term is None else [term]
            if position < positions[-1]:
                x, _ = chain.run(link, x, link.own(given), ctx)
        return terms

    return without_autocast(given[chain.inputs[0]].device.type, run)
