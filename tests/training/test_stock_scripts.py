"""Scripts as people write them, on several ranks, against the same script without reknit."""

import os
import re

import pytest

from support.processes import ROOT

SCRIPT = """
    import contextlib, hashlib, os, sys, torch, torch.distributed as dist, reknit
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.utils.data import DataLoader, DistributedSampler

    kind, mode = sys.argv[1:]
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    torch.manual_seed(0)
    rows = torch.randn(48, 64)
    net = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(3)])
    if kind == "accelerate":
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        optimizer = torch.optim.AdamW(net.parameters(), 0.01)
        model, optimizer, loader = accelerator.prepare(net, optimizer, DataLoader(range(48), 4, shuffle=True))
    else:
        model = torch.nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.02)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
        loader = DataLoader(range(48), 12 // size, sampler=DistributedSampler(range(48)))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def train(indices):
        with accelerator.accumulate(model) if kind == "accelerate" else contextlib.nullcontext():
            model(rows[indices]).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        schedule.step()

    if mode == "bare":
        for epoch in range(2):
            kind == "accelerate" or loader.sampler.set_epoch(epoch)
            for indices in loader:
                train(indices)
    else:
        with reknit.Run({"model": net, "optimizer": optimizer, "schedule": schedule}, save_every=1) as run:
            for epoch in run.epochs(2):
                for indices in run.batches(loader):
                    if mode == "kill" and rank == 1 and (restarts, run.step) in [(0, 1), (1, 3), (2, 7)]:
                        run._session._parts.saves.settle(fail_fast=False)
                        os.kill(os.getpid(), 9)
                    train(indices)
                    if mode == "leave" and run.step == 1:
                        sys.exit(0)
    weights = torch.nn.utils.parameters_to_vector(net.parameters()).detach()
    print("result", hashlib.md5(weights.numpy()).hexdigest(), weights.square().sum().item(), flush=True)
    dist.destroy_process_group()
"""


def result(launch, directory, size, *arguments):
    output = launch.run("--dir", directory, "-n", size, launch.script(SCRIPT), *arguments).finish()
    found = set(re.findall(r"result (\w+) (\S+)", output))
    return found.pop() if len(found) == 1 else found, output


@pytest.mark.timeout(600)
def test_ddp_with_zero_on_three_ranks_is_exact_and_changes_size_in_mid_epoch(launch, tmp_path):
    expected, _ = result(launch, tmp_path / "bare", 3, "zero", "bare")
    killed, output = result(launch, tmp_path / "killed", 3, "zero", "kill")
    assert (killed, output.count("Resumed from step")) == (expected, 3)
    result(launch, tmp_path / "resized", 3, "zero", "leave")
    resized, output = result(launch, tmp_path / "resized", 2, "zero", "go on")
    assert "Resumed from step 2" in output
    assert float(resized[1]) == pytest.approx(float(expected[1]), rel=1e-5)


BUCKETS = """
    import os, sys, torch, torch.distributed as dist, reknit
    from torch.nn.parallel import DistributedDataParallel
    from support.interrupting import interrupted, undisturbed

    def script(options, is_inside):
        def train(enter, fault):
            net = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(3)])
            optimizer = torch.optim.AdamW(net.parameters(), 0.01)
            torch.manual_seed(dist.get_rank())
            wrap = lambda: DistributedDataParallel(net, bucket_cap_mb=0.02, **options)
            model = None if is_inside else wrap()
            with enter({"model": net, "optimizer": optimizer}) as run:
                model = model or wrap()
                for _ in run.steps(6):
                    fault()
                    model(torch.randn(4, 64)).square().mean().backward()
                    optimizer.step(), optimizer.zero_grad()
            return torch.nn.utils.parameters_to_vector(net.parameters()).tolist()
        return train

    dist.init_process_group("gloo")
    for name, train in {
        "inside": script({}, True),
        "static": script({"static_graph": True}, False),
        "views": script({"static_graph": True, "gradient_as_bucket_view": True}, True),
    }.items():
        result, processes = interrupted(train, os.path.join(sys.argv[1], name), "preempt")
        print("result", name, result == undisturbed(train), processes > 3, flush=True)
    dist.destroy_process_group()
"""


def test_ddp_on_three_ranks_is_exact_with_a_static_graph_and_when_it_is_made_inside_the_run(launch, tmp_path):
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    script = launch.script(BUCKETS)
    output = launch.run("-n", 3, script, tmp_path, PYTHONPATH=path).finish()
    assert set(re.findall(r"result (.*)", output)) == {
        f"{each} True True" for each in ("inside", "static", "views")
    }


THAWED = """
    import sys, torch, torch.distributed as dist, reknit

    def train(steps, batches):
        for step in steps:
            if step == 2:
                optimizer.add_param_group({"params": net[0].parameters(), "lr": 0.03})
            model.zero_grad()
            model(next(batches)).square().mean().backward()
            optimizer.step(), average.update_parameters(net)

    def make():
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        optimizer = torch.optim.AdamW(net[1].parameters(), 0.01)
        return torch.randn(48, 4), net, optimizer, torch.optim.swa_utils.AveragedModel(net)

    def weights():
        return torch.nn.utils.parameters_to_vector([*net.parameters(), *average.parameters()])

    dist.init_process_group("gloo")
    rows, net, optimizer, average = make()
    model = torch.nn.parallel.DistributedDataParallel(net)
    batches = reknit.torch.Batches(rows, global_batch_size=8)
    with reknit.Run({"model": model, "optimizer": optimizer, "average": average, "data": batches}) as run:
        train(run.steps(int(sys.argv[1])), batches)
    trained = weights()
    rows, net, optimizer, average = make()
    model = net
    train(range(run.step), iter(rows.split(8)))
    print("difference", (trained - weights()).abs().max().item(), flush=True)
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_group_that_was_added_in_training_and_an_average_go_on_at_another_size(launch, directory):
    script = launch.script(THAWED)
    launch.run("--dir", directory, "-n", 2, "--cold", script, 4).finish()
    output = launch.run("--dir", directory, "-n", 1, "--cold", script, 6).finish()
    assert "Resumed from step 4" in output
    assert float(re.findall(r"difference (\S+)", output)[0]) < 1e-6  # Two ranks sum in another order.


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_accelerate_is_exact_in_the_middle_of_an_accumulation(launch, tmp_path):
    expected, _ = result(launch, tmp_path / "bare", 2, "accelerate", "bare")
    killed, output = result(launch, tmp_path / "killed", 2, "accelerate", "kill")
    assert (killed, output.count("Resumed from step")) == (expected, 3)
