"""Less common loops that are valid in one process, and easy to get silently wrong on several."""

import copy
import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import dpar
from dpar import JobError
from tests.support import oracle
from tests.support.oracle import FEW, ONCE, Parallel, Topic, exact, mlp, normed_mlp, sgd

topic = Topic()


@topic.case(**FEW)
@exact
def clipping_over_parameters_that_no_optimizer_has(job):
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model[2]), model)
    for x, y in job.batches():
        model.zero_grad()
        job.loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return model.state_dict()


@topic.case(**FEW, each=["assigned", "added in place", "copied in place"])
@exact
def hand_made_gradients(job, style):
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model))
    for x, y in job.batches():
        if style != "copied in place":
            optimizer.zero_grad(set_to_none=style == "assigned")
        gradients = torch.autograd.grad(job.loss(model(x), y), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            if parameter.grad is None:
                parameter.grad = gradient
            elif style == "added in place":
                parameter.grad += gradient
            else:
                parameter.grad.copy_(gradient)
        optimizer.step()
    return model


@topic.case(**FEW)
@exact
def gradients_replaced_after_backward(job):
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model))
    for x, y in job.batches():
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        for parameter in model.parameters():
            parameter.grad = parameter.grad.clamp(-0.05, 0.05)
        optimizer.step()
    return model


@topic.case(**FEW, each=["before", "after"])
def step_hooks_see_the_whole_model_when_sharded(comm, when):
    def program(job):
        model, seen = job.place(mlp()), []
        optimizer = job.wrap(sgd(model))

        def clip(optimizer, *_):
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.05)

        if when == "before":
            optimizer.register_step_pre_hook(clip)
        else:
            optimizer.register_step_post_hook(lambda *_: seen.append(model[0].weight.clone()))
        job.train(model, optimizer)
        return model.state_dict(), seen

    oracle.assert_exact(comm, program, shard=True)


@topic.case(**FEW)
@exact
def sharpness_aware_minimisation(job):
    model = job.place(normed_mlp())
    optimizer = job.wrap(sgd(model))
    for x, y in job.batches():
        job.loss(model(x), y).backward()
        norm = nn.utils.get_total_norm([each.grad for each in model.parameters()])
        shifts = {each: each.grad * 0.05 / norm for each in model.parameters()}
        for parameter, shift in shifts.items():
            parameter.data += shift
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        for parameter, shift in shifts.items():
            parameter.data -= shift
        optimizer.step()
        optimizer.zero_grad()
    return model


@topic.case(**FEW)
@exact
def one_graph_two_passes_and_optimizers_at_different_rates(job):
    model = job.place(normed_mlp())
    often, seldom = job.wrap(sgd(model[3])), job.wrap(sgd(model[:2]))
    for step, (x, y) in enumerate(job.batches(4)):
        logits = model(x)
        job.loss(logits, y).backward(retain_graph=True)
        job.mean(logits.square().sum(), len(y)).backward(inputs=[model[0].weight])
        for optimizer in (often, seldom)[: 1 + step % 2]:
            optimizer.step()
            optimizer.zero_grad()
    return model


@topic.case(**FEW)
@exact
def no_sync_of_one_optimizer_leaves_the_other_alone(job):
    model = job.place(mlp())
    first, last = job.wrap(sgd(model[0])), job.wrap(sgd(model[2]))
    for x, y in job.batches():
        model.zero_grad()
        with last.no_sync():
            job.loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model[0].parameters(), 0.05)
        first.step()
        last.step()
    return model


@topic.case(**FEW)
@exact
def a_step_that_all_ranks_skip(job):
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model))
    for step, (x, y) in enumerate(job.batches(4)):
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        if step != 1:
            optimizer.step()
    return model


@topic.case(**FEW)
@exact
def a_saliency_map_on_rank_0_under_no_sync(job):
    model = job.place(normed_mlp())
    optimizer = job.wrap(sgd(model))
    for _ in range(2):
        if job.rank == 0:
            with optimizer.no_sync():
                model.eval()(model[0].weight.detach()).sum().backward()
        job.train(model.train(), optimizer, 2)
    return model


@topic.case(**FEW)
@exact
def reparametrised_and_pruned_weights(job):
    model = job.place(mlp(parametrizations.spectral_norm(nn.Linear(6, 6))))
    parametrizations.weight_norm(model[0])
    optimizer = job.wrap(sgd(model), model)
    job.train(model, optimizer, 2)
    prune.l1_unstructured(model[3], "weight", 0.5)
    job.train(model, optimizer, 2)
    return model


@topic.case(**FEW)
@exact
def a_new_optimizer_and_restored_weights_for_a_second_phase(job):
    model = job.place(normed_mlp())
    best = copy.deepcopy(model.state_dict())
    job.train(model, job.wrap(sgd(model), model), 2)
    model.load_state_dict(best)
    model[3] = job.place(nn.Linear(6, 3))
    job.train(model, job.wrap(torch.optim.Adam(model.parameters()), model), 2)
    return model


@topic.case(**FEW)
@exact
def a_mean_loss_times_its_count_on_an_empty_rank(job):
    model = job.place(mlp())
    optimizer, losses = job.wrap(sgd(model)), []
    for x, y in job.batches():
        optimizer.zero_grad()
        losses.append(job.mean(F.cross_entropy(model(x), y) * len(y), len(y)))
        losses[-1].backward()
        optimizer.step()
    return model, losses


LOCAL_LAYERS = {
    "max_norm": lambda: nn.Embedding(5, 3, max_norm=0.5),
    "scale_grad_by_freq": lambda: nn.Embedding(5, 3, scale_grad_by_freq=True),
    "track_running_stats": lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
}


@topic.case(**ONCE, each=LOCAL_LAYERS)
def layers_that_learn_from_the_local_batch_are_named(comm, option):
    model = nn.Sequential(LOCAL_LAYERS[option]()).to(comm.device)
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises((ValueError, Warning), match=option),
    ):
        Parallel(comm).wrap(sgd(model), model)


@topic.case(**ONCE)
def a_dropped_model_is_freed_and_the_next_one_trains(comm):
    job = Parallel(comm)
    model = job.place(normed_mlp())
    job.train(model, job.wrap(sgd(model), model))
    weight = weakref.ref(model[0].weight)
    del model
    if comm.rank == 0:  # The ranks need not collect at the same moment.
        gc.collect()
        assert weight() is None
    oracle.assert_exact(comm, gradients_replaced_after_backward.program)


@topic.case(**FEW)
@exact
def steps_taken_during_backward(job):
    model = job.place(mlp())
    optimizers = {each: job.wrap(torch.optim.Adam([each])) for each in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for x, y in job.batches():
        job.loss(model(x), y).backward()
    return model


@topic.case(**FEW)
@exact
def parameters_appended_to_a_group(job):
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model[0]))
    optimizer.param_groups[0]["params"].extend(model[2].parameters())
    for x, y in job.batches():
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return model


@topic.case(**ONCE)
def a_deep_copy_of_the_optimizer_is_exact_or_refused(comm):
    def program(job):
        model = job.place(mlp())
        model, optimizer = copy.deepcopy((model, job.wrap(sgd(model))))
        job.train(model, optimizer)
        return model

    try:
        oracle.assert_exact(comm, program)
    except (TypeError, JobError) as error:
        assert "state_dict" in str(error)


@topic.case(**ONCE)
def learning_rates_that_part_ways_are_named(comm):
    job = Parallel(comm)
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model))
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    with pytest.raises(JobError, match=r"\blr\b|learning rate"):
        for epoch in range(3):
            job.train(model, optimizer, 2)
            scheduler.step(epoch if comm.rank else -epoch)


@topic.case(**ONCE)
def replacing_gradients_that_are_still_local_is_refused(comm):
    job = Parallel(comm)
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model))
    with optimizer.no_sync():
        model(next(job.batches())[0]).sum().backward()
    for parameter in model.parameters():
        parameter.grad = parameter.grad.clamp(-0.05, 0.05)
    with pytest.raises(JobError, match="clipped or scaled before it was global"):
        optimizer.step()


@topic.case(**ONCE)
def a_step_skipped_on_one_rank_is_not_paired_with_a_later_one(comm):
    job = Parallel(comm, double_buffering=True)
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model))
    scaler = torch.amp.GradScaler(torch.device(comm.device).type)
    with pytest.raises(JobError):
        for step, (x, _) in enumerate(job.batches(1 + comm.rank)):
            optimizer.zero_grad()
            overflows = (step, comm.rank) == (0, 1)
            scaler.scale(model(x).sum() * (torch.inf if overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        optimizer.state_dict()  # Waits for what is in flight.


@topic.case(**ONCE, gpu=False)
def a_mean_is_right_between_threads_of_different_names(comm):
    with ThreadPoolExecutor(1, f"only on rank {comm.rank}") as pool:
        assert pool.submit(dpar.global_mean, comm.rank + 1.0, 1, comm).result() == 1.5


@topic.case(**FEW)
@exact
def gradients_stay_averaged_after_the_optimizer_is_dropped(job):
    model = job.place(mlp())
    job.wrap(sgd(model))
    gc.collect()
    job.train(model, sgd(model))
    return model
