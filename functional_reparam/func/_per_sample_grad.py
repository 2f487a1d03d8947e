"""Statistics of each member's gradient, at about the cost of one backward pass."""

from collections.abc import Callable
from typing import Any

from ._entry import outside_the_graph, require_callable
from ._objective import Objective
from ._per_sample.call import Experience, PerSampleCall
from ._per_sample.gradients import Gradients
from ._randomness import Randomness, draws_for, require_randomness


def per_sample_grad(
    f: Callable[..., Any],
    in_dims: Any = 0,
    *,
    has_aux: bool = False,
    randomness: Randomness = "error",
) -> Callable[..., tuple[Gradients, Any]]:
    """Return a function from `(params, *batch)` to the members' `Gradients` and their values.

    A member's gradient is that of `f(params, *member)` in `params`, and the members run as under
    `fr.func.vmap`. The gradients of linear layers, embeddings, convolutions and attention are kept
    as two factors, through any transforms of their weights. All others are built whole, so the
    results are exact for every function.

    Args:
        f: Returns a scalar. Keywords are passed on.
        in_dims: For the arguments after `params`, as in `vmap`.
        has_aux: `f` returns `(value, aux)`, and the second result is `(values, aux)`, stacked.
        randomness: As in `vmap`.

    Examples:
        >>> each = fr.func.per_sample_grad(lambda w, x: w @ x)
        >>> gradients, values = each(torch.ones(2), torch.tensor([[3.0, 4.0], [0.0, 1.0]]))
        >>> gradients.norms(), gradients.sum_of_squares()
        (tensor([5., 1.]), tensor([ 9., 17.]))
    """
    require_callable(f, "per_sample_grad")
    require_randomness(randomness)
    experience = Experience()
    warned: set[str] = set()

    def of_each(params: Any, /, *batch: Any, **kwargs: Any) -> tuple[Gradients, Any]:
        objective = Objective(f, params, kwargs, has_aux, "per_sample_grad")
        members = objective.members(in_dims, batch)
        call = PerSampleCall(objective, members, draws_for(randomness, len(members)), experience)
        gradients, output = call.gradients(members)
        call.finish("per_sample_grad", warned)
        return gradients, objective.for_user(*output)

    return outside_the_graph(of_each, f, "per_sample_grad")
