"""The optimisers that a recipe can name."""

import re

import torch
from torch import Tensor, nn

from nnunet_axial.networks.acceleration import compute_dtype
from nnunet_axial.recipes.settings import TunedRecipe

MUON_MOMENTUM, MUON_SQUARES_MOMENTUM = 0.9, 0.99
NARROWEST_MATRIX = 5  # a layer with fewer inputs or outputs has too few directions to even out
# Those that read the scan or write the logits. A residual encoder's first stage reads its stem instead.
OUTER_LAYERS = re.compile(
    r"encoder\.(stem\.convs\.0|stages\.0\.0\.convs\.0|blocks\.0\.0|scaled_inputs)\."
    r"|decoder\.(seg_layers|heads|mergers)\."
)
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


def weights_by_rate_share(recipe: TunedRecipe, network: nn.Module) -> dict[float, list[Tensor]]:
    """The optimiser's groups, by how much of the schedule's learning rate each gets."""
    by_share: dict[float, list[Tensor]] = {}
    for name, weight in network.named_parameters():
        by_share.setdefault(recipe.attention_rate if ".attention." in name else 1, []).append(weight)
    return by_share


def make_optimizer(recipe: TunedRecipe, network: nn.Module) -> torch.optim.Optimizer:
    groups = [{"params": weights} for weights in weights_by_rate_share(recipe, network).values()]
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if recipe.optimizer == "adam":
        return torch.optim.Adam(groups, rate, weight_decay=decay, fused=True)
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, rate, momentum=0.99, weight_decay=decay, nesterov=True, foreach=True)
    if recipe.optimizer == "rmsprop":
        return torch.optim.RMSprop(groups, rate, weight_decay=decay, momentum=0.9)
    dtype = compute_dtype(next(network.parameters()).device, recipe.precision)
    return Muon(groups, rate, decay, _hidden_weights(network), dtype)


def _hidden_weights(network: nn.Module) -> set[Tensor]:
    return {
        weight
        for name, weight in network.named_parameters()
        if name.endswith("weight") and _is_wide_matrix(weight) and not OUTER_LAYERS.search(name)
    }


def _is_wide_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(weight.shape[:2]) >= NARROWEST_MATRIX


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Keep the singular vectors, and move the singular values close to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T, dtype).T
    linear, cubic, quintic = NEWTON_SCHULZ
    x = (matrix / (matrix.norm() + 1e-12)).to(dtype)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.Optimizer):
    """Hidden layers move along their orthogonalised momentum, and all else as under Adam.

    PyTorch's own Muon takes neither convolutions nor vectors.
    """

    def __init__(
        self, groups: list[dict], rate: float, weight_decay: float, hidden: set[Tensor], dtype: torch.dtype
    ) -> None:
        super().__init__(groups, {"lr": rate, "weight_decay": weight_decay})
        self.hidden, self.dtype = hidden, dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                # A resumed weight goes on as it began, which only Adam's state shows.
                is_hidden = "squares" not in state if state else weight in self.hidden
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                state["momentum"].lerp_(weight.grad, 1 - MUON_MOMENTUM)
                if is_hidden:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    self._orthogonal_step(weight, state, group["lr"])
                else:
                    self._adam_step(weight, state, group["lr"])

    def _orthogonal_step(self, weight: Tensor, state: dict, rate: float) -> None:
        assert weight.grad is not None
        # Nesterov's look-ahead. With the channels last, a kernel flattens without a copy.
        ahead = weight.grad.lerp(state["momentum"], MUON_MOMENTUM).movedim(1, -1)
        direction = orthogonalise(ahead.flatten(1), self.dtype)
        as_large_as_adams = 0.2 * max(direction.shape) ** 0.5
        weight.movedim(1, -1).sub_(direction.reshape(ahead.shape), alpha=rate * as_large_as_adams)

    def _adam_step(self, weight: Tensor, state: dict, rate: float) -> None:
        assert weight.grad is not None
        steps = state["steps"] = state.get("steps", 0) + 1
        squares = state["squares"] = state["squares"] if steps > 1 else torch.zeros_like(weight)
        squares.lerp_(weight.grad.square(), 1 - MUON_SQUARES_MOMENTUM)
        spread = (squares / (1 - MUON_SQUARES_MOMENTUM**steps)).sqrt_().add_(1e-8)
        weight.addcdiv_(state["momentum"], spread, value=-rate / (1 - MUON_MOMENTUM**steps))
