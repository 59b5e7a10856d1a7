"""Writes a loop on `run.epochs` and `run.batches`."""

from generated.source import block, either, lines
from generated.writers import data

_LOADERS = data.DATA_LOADERS | {"stateful": 2, "batches": 2, "records": 2, "function": 1, "list": 1}


def write(script, choices, training, ending):
    """Return the data and the loop."""
    kinds = data.DATA_LOADERS | {"distributed": 0} if training.is_accelerated else _LOADERS
    dataset = data.write(script, choices, kinds)
    may_be_remade = dataset.kind not in ("batches", "records") and not training.is_accelerated
    is_remade = dataset.kind == "function" or (may_be_remade and choices.chance("loader in epoch", 0.12))
    if not is_remade:
        training.setup.append(dataset.assigned("loader = "))
    if training.is_accelerated:
        prepared = "model, optimizer, loader" + ", validation" * choices.chance("prepared validation", 0.5)
        training.setup.append(f"{prepared} = accelerator.prepare({prepared})")

    leaves = ending != "count" and choices.pick("leaves", "after a batch", "after an epoch")
    condition = f"step >= {choices.pick('last step', 3, 5, 6, 8, 11)}" if leaves == "after a batch" else "bad"
    leave = {"return": f"return {training.report()}", "stop": either("break", "run.stop()")}.get(
        ending, "break"
    )
    leave = block(f"if {condition}:", leave)
    batches = _batches(choices, training, dataset, leave if leaves == "after a batch" else None)
    if ending != "return" and choices.chance("function for an epoch", 0.3):
        variables = ", ".join(["step", "total", *(each for each in _VARIABLES if each in training.reported)])
        head = f"def train_one_epoch(loader, {variables}):"
        before, batches = block(head, batches, f"return {variables}"), f"{variables} = {head[4:-1]}"
    else:
        before = None
    set_epoch = dataset.has_set_epoch and not training.is_accelerated and "loader.sampler.set_epoch(epoch)"
    if set_epoch and choices.chance("leaves set_epoch to reknit", 0.5):
        set_epoch = either(set_epoch, "")
    elif training.is_accelerated and not is_remade:
        # `run.batches` calls it. By itself, Accelerate would repeat the order of an epoch that was cut short.
        set_epoch = either("loader.set_epoch(epoch)", "")
    if has_new_optimizer := not training.is_accelerated and choices.chance("new optimizer", 0.12):
        del training.reported["optimizer"]  # An export has only what is in the state.
    epoch = lines(
        is_remade and dataset.assigned("loader = "),
        set_epoch,
        training.begin_period("epoch"),
        has_new_optimizer and "if epoch == 1:\n    optimizer = torch.optim.RMSprop(net.parameters(), 0.01)",
        batches,
        training.end_period(),
        leaves and (either(f"if {condition}:\n    break", "") if _has_stopped(ending, leaves) else leave),
    )
    count = choices.pick("epochs", 2, 3, 3, 4)
    if ending == "count" and choices.chance("two stages", 0.2):
        second = either(f"for epoch in range(1, {count}):", f"for epoch in run.epochs({count}):")
        between = 'optimizer.param_groups[0]["lr"] = 0.015'
        return dataset, lines(before, block(_head(1), epoch), between, block(second, epoch))
    if ending == "break" and leaves == "after an epoch" and choices.chance("a stage after a break", 0.6):
        second = either(
            f"for epoch in range(epoch + 1, {count + 2}):", f"for epoch in run.epochs({count + 2}):"
        )
        between = 'optimizer.param_groups[0]["lr"] *= random.random()\nbad = 0'
        return dataset, lines(before, block(_head(count), epoch), between, block(second, epoch))
    return dataset, lines(before, block(_head(count), epoch))


_VARIABLES = "best", "bad", "best_weights"


def _has_stopped(ending, leaves):
    return ending == "stop" and leaves == "after a batch"


def _head(count):
    return either(f"for epoch in range({count}):", f"for epoch in run.epochs({count}):")


def _batches(choices, training, dataset, leave):
    size = training.accumulation
    per_step = f", per_step={size}" if size > 1 and choices.chance("per_step", 0.6) else ""
    wrapped = "enumerate({})"
    if choices.chance("progress bar", 0.15):
        training.definitions.append("from tqdm import tqdm")
        wrapped = "tqdm(enumerate({}), disable=RANK > 0)"
    head = either(
        *(f"for i, batch in {wrapped.format(each)}:" for each in ("loader", f"run.batches(loader{per_step})"))
    )
    is_update = "accelerator.sync_gradients" if training.is_accelerated else f"(i + 1) % {size} == 0"
    update = lines(
        training.update(),
        "step += 1",
        choices.chance("validation in epoch", 0.2) and block("if step % 3 == 0:", training.end_period()),
        leave,
    )
    if size > 1 or training.is_accelerated:
        update = block(f"if {is_update}:", update)
    work = lines(training.backward(is_update), update)
    return block(
        head,
        dataset.kind == "records" and "batch = load(batch)",
        block("with accelerator.accumulate(model):", work) if training.is_accelerated else work,
        choices.chance("epochs cut short", 0.1)
        and block(f"if i + 1 == {2 if size == 1 else size}:", "break"),
    )
