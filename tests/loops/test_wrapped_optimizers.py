"""Optimizers and schedulers that hold others resume exactly, whatever their own `state_dict` leaves out."""

from collections import defaultdict

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

from support.interrupting import interrupted, undisturbed


class Sam(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.base_optimizer, self.param_groups = inner, inner.param_groups

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["old"] = parameter.detach().clone()
        self.base_optimizer.step()


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.optimizer, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state, self.steps = defaultdict(dict), 0
        self.param_groups[0]["counter"] = 0

    def step(self):
        self.optimizer.step()
        self.steps += 1
        group = self.param_groups[0]
        group["counter"] += 1
        for fast in group["params"] if group["counter"] % 2 else ():
            slow = self.state[fast].setdefault("slow", fast.detach().clone())
            slow += (fast.detach() - slow) / self.steps
            fast.data.copy_(slow)


class LookaheadWithIdentities(Lookahead):
    def state_dict(self):
        inner = self.optimizer.state_dict()
        slow = {id(key): each for key, each in self.state.items()}
        return {"fast_state": inner["state"], "slow_state": slow, "param_groups": inner["param_groups"]}


class LookaheadThatPassesOn(Lookahead):
    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, saved):
        self.optimizer.load_state_dict(saved)


class WarmUp(LRScheduler):
    def __init__(self, optimizer, after_scheduler):
        self.after_scheduler = after_scheduler
        super().__init__(optimizer)

    def get_lr(self):
        return self.base_lrs

    def step(self):
        (self.after_scheduler.step if self.last_epoch > 0 else super().step)()


@pytest.mark.parametrize("how", ["preempt", pytest.param("kill", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (Sam, ["optimizer", "scheduler"]),
        (Lookahead, ["inner"]),
        (LookaheadWithIdentities, ["optimizer"]),
        (LookaheadThatPassesOn, ["optimizer"]),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [(Sam, []), (Lookahead, ["optimizer", "inner"]), (LookaheadThatPassesOn, ["inner"])]
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*step")
def test_a_script_ends_as_without_reknit(directory, caplog, wrap, names, how):
    def train(enter, fault):
        model = torch.nn.Linear(2, 1)
        inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        optimizer, scheduler = wrap(inner), WarmUp(inner, CosineAnnealingLR(inner, 6))
        objects = {"inner": inner, "optimizer": optimizer, "scheduler": scheduler}
        with enter({"model": model} | {name: objects[name] for name in names}) as run:
            for _ in run.epochs(2):
                for batch in run.batches(torch.eye(2)):
                    fault()
                    model.zero_grad()
                    model(batch).square().sum().backward()
                    optimizer.step()
                    scheduler.step()
        return model.weight.tolist(), optimizer.param_groups[0]["lr"]

    assert interrupted(train, directory, how)[0] == undisturbed(train)
    assert "anew" not in caplog.text


class Gaussians:
    def __init__(self):
        self.points = torch.nn.Parameter(torch.randn(2))
        self.optimizer = torch.optim.SGD([self.points], lr=0.1, momentum=0.9)

    def densify(self, count):
        slots = self.optimizer.state.pop(self.points)
        slots["momentum_buffer"] = torch.cat([slots["momentum_buffer"], torch.zeros(count)])
        self.points = torch.nn.Parameter(torch.cat([self.points.detach(), torch.randn(count)]))
        self.optimizer.param_groups[0]["params"][0], self.optimizer.state[self.points] = self.points, slots


def test_a_parameter_that_training_replaces_comes_back(directory):
    def train(enter, fault):
        gaussians = Gaussians()
        with enter({"optimizer": gaussians.optimizer}) as run:
            for step in run.steps(5):
                fault()
                gaussians.points.square().sum().backward()
                gaussians.optimizer.step()
                gaussians.optimizer.zero_grad()
                if step % 2 == 0:
                    gaussians.densify(step)
        return gaussians.points.tolist()

    assert interrupted(train, directory, "preempt")[0] == undisturbed(train)
