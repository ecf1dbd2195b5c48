import copy
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import kvstore
from kvstore import ArgumentTypeError, InvalidArgumentError, PeerLostError, UnsupportedError
from kvstore.torch import DataParallel, register_comm_hook
from support.workers import outcomes, run_workers

ONE_EACH = 1e-9  # a bucket size


def network(*extra):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), *extra)


def batch(seed):
    return torch.randn(5, 4, generator=torch.Generator().manual_seed(seed))


def loss(model, seed=0):
    return (model(batch(seed)) - 1).square().mean()


def sgd(**settings):
    return kvstore.optimizer.create("sgd", learning_rate=0.1, **settings)


def gradients(module, *seeds):
    """Of the mean loss over batches, by plain autograd on a copy."""
    module = copy.deepcopy(module)
    total = sum(loss(module, seed) for seed in seeds) / len(seeds)
    return torch.autograd.grad(total, list(module.parameters()))


@pytest.fixture
def kv():
    with kvstore.create("local") as store:
        yield store


def test_backward_leaves_the_mean_gradient_and_a_second_one_adds_to_it(make_job):
    plain = network()

    def work(kv):
        model = DataParallel(copy.deepcopy(plain), kv)
        loss(model, kv.rank).backward()
        first = [p.grad.clone() for p in model.parameters()]
        loss(model, 3 + kv.rank).backward()
        return first, [p.grad - before for p, before in zip(model.parameters(), first, strict=True)]

    for first, added in run_workers(make_job(3), work):
        torch.testing.assert_close(first, gradients(plain, 0, 1, 2))
        torch.testing.assert_close(added, gradients(plain, 3, 4, 5))


def test_late_layers_are_updated_while_the_backward_pass_is_still_at_an_early_one(kv):
    has_arrived, seen = threading.Event(), []
    kv.set_updater(lambda key, merged, stored: key == "2.weight" and has_arrived.set())
    model = DataParallel(network(), kv, bucket_mb=ONE_EACH)
    hidden = model.module[0](batch(0))
    hidden.register_hook(lambda _: seen.append(has_arrived.wait(50)))
    model.module[1:](hidden).sum().backward()
    assert seen == [True]


def test_the_rest_of_a_backward_pass_reads_the_weights_from_before_the_step(kv):
    module = network()
    model = DataParallel(module, kv, sgd(), bucket_mb=ONE_EACH)
    plain = copy.deepcopy(module)

    def run(net, pause):
        hidden = net[0](batch(0)) @ net[2].weight.detach()
        hidden.register_hook(lambda _: pause())
        net[2](hidden).square().sum().backward()

    run(model.module, kv.barrier)
    run(plain, lambda: None)
    torch.testing.assert_close(module[0].weight, plain[0].weight - 0.1 * plain[0].weight.grad)
    assert all(p.grad is None for p in model.parameters())


def test_nothing_leaves_inside_no_sync_or_from_autograd_grad(make_job):
    (kv,) = make_job(1)
    model = DataParallel(network(nn.BatchNorm1d(4)), kv, sgd())
    with model.no_sync():
        loss(model).backward()
    torch.autograd.grad(loss(model), list(model.parameters()))
    assert kv.step == 0
    loss(model).backward()
    assert kv.step == 1


def test_a_checkpoint_resumes_exactly_and_loads_into_the_plain_module(make_job, tmp_path):
    def run(kv, seeds, before=lambda model: None):
        model = DataParallel(network(nn.BatchNorm1d(4)), kv, sgd(momentum=0.9))
        before(model)
        for seed in seeds:
            loss(model, seed + 10 * kv.rank).backward()
            if seed == 1:
                kv.save(tmp_path / "middle")
        kv.save(tmp_path / "end")
        return model.module.state_dict()

    def resume(kv):
        return run(kv, [2, 3], lambda model: (kv.load(tmp_path / "middle"), model.pull()))

    whole, _ = run_workers(make_job(2), lambda kv: run(kv, range(4)))
    for resumed in run_workers(make_job(2), resume):
        torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    plain = network(nn.BatchNorm1d(4))
    report = plain.load_state_dict(load_file(tmp_path / "end/weights.safetensors"), strict=False)
    assert not report.missing_keys
    torch.testing.assert_close(plain.state_dict(), whole, atol=0, rtol=0)


@pytest.mark.parametrize("optimizer", [sgd(wd=0.5, lazy_update=False), "lamb"])
def test_an_optimizer_that_moves_every_row_of_a_sparse_table_is_followed(kv, optimizer):
    model = DataParallel(nn.Embedding(9, 3, sparse=True), kv, optimizer)
    for row in (1, 2):
        model(torch.tensor([row])).square().sum().backward()
    assert (model.module.weight.detach().numpy() == kv.pull("weight")).all()


def test_a_sparse_table_that_one_worker_skips_gets_the_others_rows(make_job):
    def work(kv):
        model = DataParallel(nn.ModuleList([nn.EmbeddingBag(9, 4, sparse=True), network()]), kv)
        table, rest = model.module
        for uses_table in (False, kv.rank == 1):
            assert table.weight.grad is None
            rows = table(torch.tensor([[2, 7]])) if uses_table else 0
            (rest(batch(0)).sum() + 8 * torch.as_tensor(rows).sum()).backward()
        return table.weight.grad

    for gradient in run_workers(make_job(2), work):
        assert gradient.coalesce().indices().tolist() == [[2, 7]]
        assert gradient.coalesce().values().tolist() == [[2] * 4] * 2


def test_a_sparse_embedding_tied_to_a_dense_layer_is_dense(kv):
    module = nn.Sequential(nn.Embedding(4, 4, sparse=True), nn.Linear(4, 4))
    module[1].weight = module[0].weight
    plain = copy.deepcopy(module)
    for net in (DataParallel(module, kv), plain):
        net(torch.tensor([1, 3])).square().sum().backward()
    torch.testing.assert_close(module[0].weight.grad, plain[0].weight.grad)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_the_next_rank_supplies_the_buffers_when_rank_0_leaves(make_job, reduce):
    def work(kv):
        model = DataParallel(network(nn.BatchNorm1d(4)), kv, sgd())
        for step in range(4):
            if step == 1 and kv.rank == 0:
                return kv.leave()
            loss(model, step + 10 * kv.rank).backward()
        return model.module.state_dict()

    _, second, third = run_workers(make_job(3, reduce=reduce), work)
    assert second["3.num_batches_tracked"] == 4
    torch.testing.assert_close(second, third, atol=0, rtol=0)


def test_without_sync_buffers_each_worker_keeps_its_own(make_job):
    def work(kv):
        model = DataParallel(network(nn.BatchNorm1d(4)), kv, sync_buffers=False)
        loss(model, kv.rank).backward()
        return model.module[3].running_mean

    first, second = run_workers(make_job(2), work)
    assert (first != second).all()


def test_dist_async_applies_each_workers_gradient_whole(make_job):
    first, second = make_job(2, kind="dist_async")
    models = run_workers([first, second], lambda kv: DataParallel(network(), kv, sgd()))
    start = copy.deepcopy(models[0].module)
    for seed, model in enumerate(models):
        loss(model, seed).backward()
    moved = zip(start.parameters(), gradients(start, 0, 1), strict=True)
    torch.testing.assert_close(list(models[1].parameters()), [p - 0.2 * g for p, g in moved])


def test_compression_applies_to_gradients_for_torch_optim(kv):
    kv.set_gradient_compression({"type": "bf16"})
    module = network()
    expected = [gradient.bfloat16().float() for gradient in gradients(module, 0)]
    loss(DataParallel(module, kv)).backward()
    torch.testing.assert_close([p.grad for p in module.parameters()], expected, atol=0, rtol=0)


def test_two_modules_share_a_store_under_prefixes(kv):
    kv.set_optimizer(sgd())
    modules = {"a.": network(), "b.": network()}
    plain = nn.Sequential(*copy.deepcopy(modules).values())
    loss(nn.Sequential(*(DataParallel(m, kv, prefix=p) for p, m in modules.items()))).backward()
    loss(plain).backward()
    for module, before in zip(modules.values(), plain, strict=True):
        torch.testing.assert_close(module[0].bias, before[0].bias - 0.1 * before[0].bias.grad)


def test_a_parameter_frozen_after_wrapping_stands_still_until_it_is_thawed(kv):
    model = DataParallel(network(), kv, sgd(wd=0.5))
    weight = model.module[0].weight
    before = weight.clone()
    for is_trained in (False, True):
        weight.requires_grad_(is_trained)
        loss(model).backward()
        assert torch.equal(weight, before) != is_trained


def test_thawing_a_parameter_that_was_wrapped_frozen_is_refused(kv):
    module = network()
    module[0].requires_grad_(False)
    model = DataParallel(module, kv)
    module.requires_grad_(True)
    with pytest.raises(UnsupportedError, match=r"'0\.weight' was frozen"):
        loss(model)


def test_weights_loaded_behind_the_stores_back_are_not_silently_undone(kv):
    model = DataParallel(network(), kv, sgd())
    model.module.load_state_dict(network().state_dict())
    with pytest.raises(UnsupportedError, match="changed in place after wrapping"):
        loss(model).backward()
    model.pull()
    model.zero_grad()
    loss(model).backward()


def test_an_optimizer_set_on_the_store_after_wrapping_is_refused(kv):
    model = DataParallel(network(), kv)
    kv.set_optimizer(sgd())
    with pytest.raises(UnsupportedError, match="turn them into weights"):
        loss(model).backward()


def test_a_parameter_shared_by_reentrant_checkpoints_is_refused(kv):
    layer = DataParallel(nn.Linear(4, 4), kv)
    hidden = checkpoint(layer, batch(0).requires_grad_(), use_reentrant=True)
    with pytest.raises(UnsupportedError, match="use_reentrant=False"):
        checkpoint(layer, hidden, use_reentrant=True).sum().backward()


def fail_in_mid_backward(model):
    hidden = model.module[0](batch(0))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.module[1:](hidden).sum().backward()


def test_a_backward_pass_that_fails_before_anything_has_left_can_be_repeated(kv):
    module = network()
    expected, model = gradients(module, 0), DataParallel(module, kv)
    fail_in_mid_backward(model)
    loss(model).backward()
    torch.testing.assert_close([p.grad for p in module.parameters()], expected)


def test_a_worker_that_has_sent_half_a_step_cannot_go_on(make_job):
    def work(kv):
        model = DataParallel(network(), kv, bucket_mb=ONE_EACH)
        fail_in_mid_backward(model)
        with pytest.raises(UnsupportedError, match="out of step"):
            loss(model)

    run_workers(make_job(2), work)


def test_a_lost_worker_is_an_error_from_backward(make_job):
    def work(kv):
        model = DataParallel(network(), kv, bucket_mb=ONE_EACH)
        return kv.close() if kv.rank else loss(model).backward()

    error, _ = outcomes(make_job(2), work)
    assert isinstance(error, PeerLostError) and "rank 1" in str(error)


def test_a_lost_worker_is_an_error_from_ddps_backward(make_job, make_groups):
    groups = make_groups(2)

    def work(kv):
        model = DistributedDataParallel(network(), process_group=groups[kv.rank])
        register_comm_hook(model, kv)
        return kv.close() if kv.rank else loss(model).backward()

    error, _ = outcomes(make_job(2), work)
    assert isinstance(error, RuntimeError) and "rank 1" in str(error)


def test_the_hook_refuses_a_store_of_other_workers(kv, make_groups):
    models = run_workers(
        make_groups(2), lambda group: DistributedDataParallel(network(), process_group=group)
    )
    with pytest.raises(InvalidArgumentError, match="DDP has 2 workers, and this local store has 1"):
        register_comm_hook(models[0], kv)


def test_workers_whose_models_differ_only_in_shape_are_refused(make_job):
    first, second = make_job(2)
    DataParallel(nn.Linear(2, 8, bias=False), first)
    with pytest.raises(InvalidArgumentError, match="rank 1's model differs"):
        DataParallel(nn.Linear(8, 2, bias=False), second)


@pytest.mark.parametrize("optimizer", [None, "sgd"])
def test_a_late_worker_gets_the_weights_or_an_error_but_never_gradients(
    make_job, request, optimizer
):
    job = {"job": request.node.name, "min_workers": 1}
    first, second = make_job(2, **job)
    model, _ = run_workers([first, second], lambda kv: DataParallel(network(), kv, optimizer))
    second.leave()
    loss(model).backward()
    server = request.getfixturevalue("shared_servers")[0]
    place = {"servers": str(server.address), "token": server.token, "num_workers": 2, "rank": 1}
    late = kvstore.create("dist_sync", **job, **place)
    try:
        if optimizer is None:
            with pytest.raises(UnsupportedError, match="already training"):
                DataParallel(network(), late)
        else:
            joined = DataParallel(network(), late, optimizer)
            torch.testing.assert_close(joined.state_dict(), model.state_dict(), atol=0, rtol=0)
    finally:
        late.leave()


def test_a_module_can_be_wrapped_again_only_after_unwrap(kv):
    model = DataParallel(network(), kv, sgd())
    with pytest.raises(InvalidArgumentError, match=r"unwrap\(\) first"):
        DataParallel(model.module, kv, prefix="again.")
    module = model.unwrap()
    loss(module).backward()
    assert all(p.grad is not None for p in module.parameters())
    DataParallel(module, kv, prefix="again.")


def test_bad_arguments_are_named(kv, make_job):
    module = network()
    refusals = [
        (ArgumentTypeError, "torch.nn.Module", (kv, module), {}),
        (ArgumentTypeError, "kvstore.create", (module, "local"), {}),
        (ArgumentTypeError, "leave it out", (module, kv, torch.optim.SGD(module.parameters())), {}),
        (InvalidArgumentError, "adma", (module, kv, "adma"), {}),
        (InvalidArgumentError, "bucket_mb", (module, kv), {"bucket_mb": 0}),
        (InvalidArgumentError, "no parameter", (nn.Tanh(), kv), {}),
        (InvalidArgumentError, "no values yet", (nn.LazyLinear(3), kv), {}),
        (ArgumentTypeError, "complex64", (nn.Linear(2, 2, dtype=torch.complex64), kv), {}),
        (UnsupportedError, "does not sum", (module, *make_job(1, kind="dist_async")), {}),
    ]
    for kind, text, arguments, keywords in refusals:
        with pytest.raises(kind, match=text):
            DataParallel(*arguments, **keywords)
    loss(DataParallel(module, kv)).backward()  # none of them has changed the store
