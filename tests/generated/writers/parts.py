"""Writes a PyTorch model, its optimizers and its schedulers."""

from generated.source import block, lines

_OPTIMIZERS = {
    "sgd": "SGD({}, lr=0.05)",
    "momentum": "SGD({}, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01)",
    "dampened": "SGD({}, lr=0.05, momentum=0.9, dampening=0.5)",
    "adam": "Adam({}, lr=0.02, amsgrad=True)",
    "adamw": "AdamW({}, lr=0.02)",
    "fused": "AdamW({}, lr=0.02, fused=True)",
    "rmsprop": "RMSprop({}, lr=0.01, momentum=0.5, centered=True)",
    "adagrad": "Adagrad({}, lr=0.05, lr_decay=0.1)",
    "nadam": "NAdam({}, lr=0.02)",
    "adafactor": "Adafactor({}, lr=0.05)",
    "asgd": "ASGD({}, lr=0.05, t0=3)",
}
_SCHEDULERS = {
    "one_cycle": "OneCycleLR({0}, 0.05, total_steps=200, pct_start=0.04, cycle_momentum=False)",
    "lambda": "LambdaLR({0}, lambda count: min((count + 1) / 4, 0.95**count))",
    "cosine": "CosineAnnealingLR({0}, 30)",
    "restarts": "CosineAnnealingWarmRestarts({0}, 3, 2)",
    "cyclic": "CyclicLR({0}, 0.005, 0.05, 3, mode='triangular2', cycle_momentum=False)",
    "sequential": "SequentialLR({0}, [schedulers.LinearLR({0}), schedulers.ExponentialLR({0}, 0.9)], [2])",
    "chained": "ChainedScheduler([schedulers.ConstantLR({0}, 0.5, 2), schedulers.StepLR({0}, 2, 0.8)])",
    "step": "StepLR({0}, 2, 0.7)",
}
SCHEDULERS = "from torch.optim import lr_scheduler as schedulers"


def network(choices, *, may_be_lazy, may_tie=True):
    """Return the class `Network`, with the parts `body` and `head`."""
    is_lazy = may_be_lazy and choices.chance("lazy", 0.15)
    layers = ["nn.LazyLinear(8)" if is_lazy else "nn.Linear(8, 8)"]
    if choices.chance("batch norm", 0.4):
        norm = f"nn.BatchNorm1d(2, momentum={choices.pick('momentum', 0.1, 0.1, None)})"
        layers += ["nn.Unflatten(1, (2, 4))", norm, "nn.Flatten()"]
    layers.append("nn.Tanh()")
    if choices.chance("dropout", 0.6):
        layers.append("nn.Dropout(0.2)")
    extra = choices.pick("extra", none=5, tied=2 * may_tie, frozen=2, spectral_norm=1, counter=1, skipped=1)
    return block(
        "class Network(nn.Module):",
        block(
            "def __init__(self):",
            "super().__init__()",
            f"self.body = nn.Sequential({', '.join(layers)})",
            "self.middle, self.head = nn.Linear(8, 8), nn.Linear(8, 8)",
            extra == "tied" and "self.head.weight = self.middle.weight",
            extra == "frozen" and "self.middle.requires_grad_(False)",
            extra == "spectral_norm" and "nn.utils.parametrizations.spectral_norm(self.middle)",
            extra == "counter" and 'self.register_buffer("calls", torch.zeros(()))',
        ),
        block(
            "def forward(self, x):",
            "x = self.body(x)",
            extra == "counter" and "self.calls += self.training\nx = x * (1 + self.calls / 100)",
            extra == "skipped" and "if self.training and random.random() < 0.4:\n    return self.head(x)",
            "return self.head(self.middle(x).tanh())",
        ),
    )


def optimizer(choices, parameters, name="optimizer"):
    kind = choices.pick(name, *_OPTIMIZERS)
    if kind == "adagrad" and choices.made.get("lazy"):  # It makes its slots at once.
        kind = "adam"
    return "torch.optim." + _OPTIMIZERS[kind].format(parameters)


def scheduler(choices, of, name="scheduler"):
    return "schedulers." + _SCHEDULERS[choices.pick(name, *_SCHEDULERS)].format(of)


def plateau(of):
    return f"schedulers.ReduceLROnPlateau({of}, factor=0.5, patience=0, threshold=0.1)"


def seeding(choices, ranks):
    seed = "RANK" if ranks > 1 and choices.chance("seed for each rank", 0.6) else "0"
    return lines(f"torch.manual_seed({seed})", f"np.random.seed({seed})", f"random.seed({seed})")


def options(choices):
    """Return the arguments that `Run` and the adapters share."""
    every = choices.pick("save_every", 1, 2, 3, 5, 7)
    return f'directory="run", save_every={every}'
