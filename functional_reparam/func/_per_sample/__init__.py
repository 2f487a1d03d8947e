"""Per-sample gradients that are never built.

A member's gradient of a linear layer is `GᵀA`, from the output's gradient and the input. `taps`
cuts the graph wherever a shared tensor meets a batched one, and one backward pass gives every `G`.
`shared` holds the factors of one shared tensor, `blocks` takes them back through its derivation to
the leaves, and `gradients` adds up. Whatever this cannot prove right takes `vmap(grad)`.
"""
