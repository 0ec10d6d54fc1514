"""Fine-tune a language model whose weights stay packed in nf4, by training low-rank adapters.

The packed layers pass gradients to their input, so any adapter trains over them. This one is LoRA.
Needs transformers.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import language_model
from language_model import loss_of, report
from roundel.torch import QuantizedLinear, quantize_model


class Adapted(nn.Module):
    """`layer(x) + x A^T B^T`. B starts at zero, so the model starts as it was."""

    def __init__(self, layer: QuantizedLinear, rank: int) -> None:
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layer(x) + self.up(self.down(x))
        return y


def add_adapters(model: nn.Module, rank: int) -> list[nn.Parameter]:
    """Pack and freeze the model, and return what is left to train."""
    quantize_model(model, "nf4", skip=["lm_head"])  # The output layer gets no adapter.
    model.requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            model.set_submodule(name, Adapted(layer, rank))
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = language_model.argument_parser(__doc__, steps=50)
    parser.set_defaults(lr=1e-3)
    language_model.add_count(parser, "--rank", 8, "rank of each adapter")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    model, rows = language_model.load(options)
    training, held_out = language_model.split(rows)
    report("float32", model, held_out)

    adapters = add_adapters(model, options.rank)
    report("nf4", model, held_out)
    optimizer = torch.optim.AdamW(adapters, lr=options.lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, options.steps)
    for batch in training[torch.randint(len(training), (options.steps, options.batch))]:
        torch.autograd.backward(loss_of(model.train(), batch))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    report(f"nf4 with {sum(p.numel() for p in adapters):,} trained parameters", model, held_out)


if __name__ == "__main__":
    main()
