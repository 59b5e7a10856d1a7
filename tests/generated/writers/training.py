"""Writes what a PyTorch loop of the user's own does: its setup, its step and its validation."""

from generated.source import block, either, lines, only_reknit
from generated.writers import parts

_MIXING = {
    "numpy": (None, "np.random.beta(2, 2)"),
    "python": (None, "random.random()"),
    "own_numpy": ("np.random.default_rng(5)", "rng.random()"),
    "own_python": ("random.Random(5)", "rng.random()"),
    "own_torch": ("torch.Generator().manual_seed(5)", "torch.rand((), generator=rng)"),
}
_METER = """
    class Meter:
        def __init__(self):
            self.sum, self.count = 0.0, 0
        def add(self, value):
            self.sum, self.count = self.sum + value, self.count + 1
    """


class Training:
    """The pieces of code that a loop puts in their places.

    With `keeps_variables`, the loop is one that saves the script's variables. Otherwise they go in `state`.
    """

    def __init__(self, script, choices, *, keeps_variables):
        self._choices, self._keeps_variables = choices, keeps_variables
        self._is_ddp, self.is_accelerated = script.kind == "ddp", script.kind == "accelerate"
        self._ranks = script.ranks
        self.state = {"model": "model"}
        self.reported = {"model": "net"}
        # DDP refuses lazy layers, and Accelerate uses it even for one rank.
        self.definitions = [parts.SCHEDULERS, parts.network(choices, may_be_lazy=script.kind == "torch")]
        self.setup = []
        self.accumulation = choices.pick("accumulation", 1, 1, 1, 2, 3)
        self._has_scaler = not self.is_accelerated and choices.chance("scaler", 0.2)
        self._schedule = choices.pick("schedule", none=2, step=4, epoch=2, plateau=2, by_hand=1)
        self._average = choices.pick("average", none=6, ema=1, swa=1, by_hand=1)
        self._mixing = choices.pick("mixing", None, None, None, *_MIXING)
        self._total = choices.pick("total", "number", "tensor", *["meter"] * keeps_variables)
        self._keeps_best = choices.chance("best weights", 0.3)
        self._thaws = choices.made["extra"] == "frozen" and script.ranks == 1 and choices.chance("thaw", 0.6)
        self._set_up_model()
        self._set_up_optimizers()
        self._set_up_variables()

    def variable(self, name):
        return name if self._keeps_variables else f'state["{name}"]'

    def backward(self, is_update):
        """Return the work on `batch`. `is_update` is the condition under which an update follows."""
        choices, total = self._choices, self.variable("total")
        loss = f"loss = (model(x) - y).square().mean() / {self.accumulation}"
        if choices.chance("autocast", 0.1):
            loss = block('with torch.autocast("cpu", torch.bfloat16):', loss)
        backward = "scaler.scale(loss).backward()" if self._has_scaler else "loss.backward()"
        work = lines(loss, "accelerator.backward(loss)" if self.is_accelerated else backward)
        if self._is_ddp and self.accumulation > 1 and choices.chance("no_sync", 0.6):
            work = block(f"with contextlib.nullcontext() if {is_update} else model.no_sync():", work)
        return lines(
            'x, y = batch["x"], batch["y"]',
            self._mixing and f"x = torch.lerp(x, x.flip(0), {_MIXING[self._mixing][1]} / 4)",
            work,
            '_probe.trained(batch["ids"], loss)',
            {
                "number": f"{total} += loss.item()",
                "tensor": f"{total} = {total} + loss.detach()",
                "meter": "total.add(loss.item())",
            }[self._total],
            choices.chance("log", 0.3) and only_reknit("run.log(loss=loss)"),
        )

    def update(self):
        """Return the optimizers' step, and all that goes with it. `step` counts the earlier ones."""
        choices, names = self._choices, self._optimizers
        clip = "accelerator" if self.is_accelerated else "nn.utils"
        clip = choices.chance("clipping", 0.4) and f"{clip}.clip_grad_norm_(model.parameters(), 0.5)"
        to_none = choices.chance("set_to_none", 0.8)
        return lines(
            self._schedule == "by_hand"
            and 'for group in optimizer.param_groups:\n    group["lr"] = 0.03 / math.sqrt(step + 1)',
            *(f"scaler.unscale_({name})" for name in names if clip and self._has_scaler),
            clip,
            *(f"scaler.step({name})" if self._has_scaler else f"{name}.step()" for name in names),
            self._has_scaler and "scaler.update()",
            *(f"{name}.zero_grad(set_to_none={to_none})" for name in names),
            self._schedule == "step" and "scheduler.step()",
            self._average == "ema" and "average.update_parameters(net)",
            self._average == "by_hand"
            and """
            for old, new in zip(average.parameters(), net.parameters()):
                old.data.lerp_(new.data, 0.2)
            """,
        )

    def begin_period(self, number):
        """Return what is done before an epoch, or before a stretch of steps."""
        zero = {"number": "0.0", "tensor": "torch.zeros(())", "meter": "Meter()"}[self._total]
        return lines(
            f"{self.variable('total')} = {zero}",
            self._thaws and f"if {number} == 1:\n    net.middle.requires_grad_(True)",
        )

    def end_period(self):
        """Return the validation, and all that depends on its score."""
        choices = self._choices
        best, bad, history, total = map(self.variable, ("best", "bad", "history", "total"))
        score = "score = validate()"
        if choices.chance("phase", 0.4):
            score = either(score, block('with run.phase("validation"):', score))
        return lines(
            score,
            self._schedule == "epoch" and "scheduler.step()",
            self._schedule == "plateau" and "scheduler.step(score)",
            self._average == "swa" and "average.update_parameters(net)",
            f"{history}.append((score, {'total.sum' if self._total == 'meter' else f'float({total})'}))",
            block(
                f"if score < {best} - {choices.pick('least gain', 0, 0.03, 0.2)}:",
                f"{best}, {bad} = score, 0",
                self._keeps_best and self._keep_best(),
            ),
            block("else:", f"{bad} += 1"),
            choices.chance("save", 0.3) and only_reknit('run.save(metrics={"score": score})'),
        )

    def after_loop(self):
        if not (self._keeps_best and self._choices.chance("load best", 0.6)):
            return None
        if self._keeps_variables:
            return "if best_weights:\n    net.load_state_dict(best_weights)"
        return "net.load_state_dict(best_model.state_dict())"

    def report(self):
        return f"_probe.report({', '.join(f'{name}={each}' for name, each in self.reported.items())})"

    def _keep_best(self):
        if self._keeps_variables:
            return "best_weights = copy.deepcopy(net.state_dict())"
        return "best_model.load_state_dict(net.state_dict())"

    def _add(self, name, expression):
        self.setup.append(f"{name} = {expression}")
        self.state[name] = self.reported[name] = name

    def _set_up_model(self):
        choices = self._choices
        has_copy = self._average != "none" or (self._keeps_best and not self._keeps_variables)
        self.setup += ["model = net = Network()", has_copy and choices.made.get("lazy") and _DRY_RUN]
        if self._average in ("ema", "swa"):
            rule = ", multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)" * (self._average == "ema")
            self._add("average", f"torch.optim.swa_utils.AveragedModel(net{rule})")
        elif self._average == "by_hand":
            self._add("average", "copy.deepcopy(net).eval()")
        if self._keeps_best and not self._keeps_variables:
            self._add("best_model", "copy.deepcopy(net)")
        if self._is_ddp:
            options = f"find_unused_parameters={choices.made['extra'] == 'skipped'}"
            options += f", gradient_as_bucket_view={choices.chance('bucket views', 0.3)}"
            self.setup.append(f"model = nn.parallel.DistributedDataParallel(net, {options})")

    def _set_up_optimizers(self):
        choices = self._choices
        layout = choices.pick("parameters", one=6, groups=2, two=0 if self.is_accelerated else 2)
        body, rest = "net.body.parameters()", "nn.ModuleList([net.middle, net.head]).parameters()"
        groups = f'[{{"params": {body}, "lr": 0.01}}, {{"params": {rest}}}]'
        first = {"one": "net.parameters()", "groups": groups, "two": body}[layout]
        self._add("optimizer", parts.optimizer(choices, first))
        self._optimizers = ["optimizer"]
        if layout == "two":
            self._add("optimizer_2", parts.optimizer(choices, rest, "second optimizer"))
            self._optimizers.append("optimizer_2")
        if self._schedule in ("step", "epoch"):
            self._add("scheduler", parts.scheduler(choices, "optimizer"))
        elif self._schedule == "plateau":
            self._add("scheduler", parts.plateau("optimizer"))
        if self._has_scaler:  # The larger scale overflows now and then, which skips an update.
            scale = choices.pick("scale", "2.0**10", "2.0**127")
            self._add("scaler", f'torch.amp.GradScaler("cpu", init_scale={scale}, growth_interval=3)')

    def _set_up_variables(self):
        choices = self._choices
        if self._mixing and (generator := _MIXING[self._mixing][0]):
            self.setup.append(f"rng = {generator}")
            if not self._keeps_variables or choices.chance("generator in the state", 0.3):
                self.state["rng"] = "rng"
        variables = {"best": 'float("inf")', "bad": "0", "history": "[]"}
        if self._keeps_variables:
            variables |= {"step": "0"} | ({"best_weights": "None"} if self._keeps_best else {})
            self.setup += [f"{name} = {value}" for name, value in variables.items()]
        else:
            self.state |= variables | {"total": "0.0"}
        self.reported |= {name: self.variable(name) for name in variables}
        self.definitions.append(self._total == "meter" and _METER)
        shuffles, workers = choices.chance("shuffled validation", 0.3), choices.chance("its worker", 0.08)
        self.setup += [
            f"validation = data.DataLoader(held_out, 3, shuffle={shuffles}, num_workers={int(workers)})",
            block(
                "@torch.no_grad()\ndef validate():",
                "model.eval()",
                f"measured = {choices.pick('validated', 'model', 'net')}",
                'score = sum((measured(each["x"]) - each["y"]).square().mean() for each in validation)',
                self._ranks > 1 and "torch.distributed.all_reduce(score)",
                "model.train()",
                "return score.item()",
            ),
        ]


_DRY_RUN = "net(torch.zeros(2, 8))"
