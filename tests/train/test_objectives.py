from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dpar import InputError
from dpar.train.config import Component
from dpar.train.objectives import Objective, predict

MODULE = "tests.support.losses"
IDENTITY = nn.Identity()
WEIGHT = [0.1, 2.0, 0.7]


def objective(name, metrics=None, **options):
    return Objective(Component(name, options), metrics)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def split_mean(objective, output, target, key="loss"):
    """The mean as three ranks would get it, one of them with an empty batch."""
    parts = zip(
        output.split([2, 0, len(output) - 2]), target.split([2, 0, len(output) - 2]), strict=True
    )
    totals, counts = zip(*(objective(IDENTITY, part)[key] for part in parts), strict=True)
    return sum(totals) / sum(counts)


def assert_same_value_and_gradient(actual, expected, output):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)
    gradients = [torch.autograd.grad(value, output)[0] for value in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "reference", "options"),
    [
        ("cross_entropy", F.cross_entropy, {}),
        ("cross_entropy", F.cross_entropy, {"label_smoothing": 0.1, "weight": WEIGHT}),
        ("cross_entropy", F.cross_entropy, {"ignore_index": 1, "weight": WEIGHT}),
        ("torch.nn:CrossEntropyLoss", F.cross_entropy, {"weight": WEIGHT, "reduction": "mean"}),
        ("nllloss", F.nll_loss, {"weight": WEIGHT}),
    ],
)
@pytest.mark.parametrize("positions", [(), (4,)])
def test_class_losses_equal_torchs_mean_however_split(name, reference, options, positions):
    output = randn(7, 3, *positions).requires_grad_()
    target = randn(7, *positions).mul(100).long() % 3
    target[0] = options.get("ignore_index", -100)
    actual = split_mean(objective(name, **options), output, target)
    if "weight" in options:
        options = options | {"weight": torch.tensor(WEIGHT, dtype=torch.float64)}
    assert_same_value_and_gradient(actual, reference(output, target, **options), output)


def test_cross_entropy_takes_probabilities():
    output, target = randn(5, 3).requires_grad_(), randn(5, 3).flip(0).softmax(1)
    actual = split_mean(objective("cross_entropy"), output, target)
    assert_same_value_and_gradient(actual, F.cross_entropy(output, target), output)


@pytest.mark.parametrize(
    ("name", "options", "reference"),
    [
        ("mse", {}, nn.MSELoss()),
        ("mae", {}, nn.L1Loss()),
        ("torch.nn:HuberLoss", {"delta": 0.5}, nn.HuberLoss(delta=0.5)),
        ("torch.nn.functional:smooth_l1_loss", {"beta": 2}, nn.SmoothL1Loss(beta=2)),
        (
            "BCEWithLogitsLoss",
            {"pos_weight": [3]},
            nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0)),
        ),
    ],
)
def test_a_column_is_matched_with_a_vector_value_by_value(name, options, reference):
    output, target = randn(5, 1).requires_grad_(), randn(5).flip(0).sigmoid()
    actual = split_mean(objective(name, **options), output, target)
    assert_same_value_and_gradient(actual, reference(output[:, 0], target), output)
    with pytest.raises(InputError, match=r"shape \[5, 5\] and the target \[5\]"):
        objective(name, **options)(IDENTITY, (randn(5, 5), target))


@pytest.mark.parametrize("name", ["pair", "mean", "each", "Scaled", "instance", "from_batch"])
def test_every_form_of_custom_loss_gives_the_global_mean(name):
    output, target = randn(5, 2).requires_grad_(), randn(5, 2).flip(0)
    options = {} if name in ("instance", "from_batch") else {"scale": 3}
    actual = split_mean(objective(f"{MODULE}:{name}", **options), output, target)
    expected = F.mse_loss(output, target) * options.get("scale", 1)
    assert_same_value_and_gradient(actual, expected, output)


@pytest.mark.parametrize("name", ["cross_entropy", f"{MODULE}:label_mean"])
def test_an_empty_batch_still_backpropagates_zeros(name):
    model = nn.Linear(2, 3)
    batch = torch.zeros(0, 2), torch.zeros(0, dtype=torch.long)
    total, count = objective(name)(model, batch)["loss"]
    total.backward()
    assert (total, count) == (0, 0)
    assert torch.equal(model.weight.grad, torch.zeros(3, 2))


def test_default_metrics():
    losses = ["cross_entropy", "NLLLoss", "mse", "HuberLoss", f"{MODULE}:mean"]
    names = [objective(name).metric_names for name in losses]
    assert names == [["accuracy"], ["accuracy"], ["mae"], ["mae"], []]
    assert objective("cross_entropy", {}).metric_names == []


def test_accuracy():
    output = torch.eye(3)[[0, 1, 2, 2]].requires_grad_()
    labels = torch.tensor([0, 1, 1, 2], dtype=torch.int32)
    for target in (labels, labels[:, None], torch.eye(3)[labels]):
        assert objective("cross_entropy")(IDENTITY, (output, target))["accuracy"] == (3, 4)
    ignoring = objective("cross_entropy", ignore_index=2)
    assert ignoring(IDENTITY, (output, labels))["accuracy"] == (2, 3)
    binary = objective("BCEWithLogitsLoss", {"right": Component("accuracy")})
    batch = torch.tensor([[2.0], [-1.0], [3.0]]), torch.tensor([1, 0, 0])
    assert binary(IDENTITY, batch)["right"] == (2, 3)


def test_accuracy_reads_a_single_output_as_the_loss_does_or_asks():
    def right(loss, **options):
        metrics = {"right": Component("accuracy", options)}
        batch = torch.tensor([0.9, 0.2, 0.4]), torch.tensor([1.0, 0.0, 0.0])
        return objective(loss, metrics)(IDENTITY, batch)["right"][0]

    own = f"{MODULE}:mean"
    assert right("BCELoss") == right(own, from_logits=False) == 3
    assert right("BCEWithLogitsLoss") == right(own, from_logits=True) == 1
    with pytest.raises(InputError, match=r"the loss does not tell.*from_logits: true"):
        right(own)
    several = objective(own, {"right": Component("accuracy")})
    assert several(IDENTITY, (torch.eye(3), torch.eye(3)))["right"] == (3, 3)


def test_metrics_hold_no_graph_and_may_be_python_numbers():
    metrics = {"a": Component("mae"), "b": Component(f"{MODULE}:number")}
    sums = objective("mse", metrics)(IDENTITY, (randn(4).requires_grad_(), randn(4)))
    assert [total.requires_grad for total, _ in sums.values()] == [True, False, False]
    assert sums["b"] == (0.4, 4)


def test_half_precision_outputs_are_summed_in_float32():
    output = torch.full((1000,), 300.0, dtype=torch.float16)
    assert objective("mse")(IDENTITY, (output, torch.zeros(1000)))["loss"] == (9e7, 1000)
    with torch.autocast("cpu"):
        sums = objective("cross_entropy")(nn.Linear(2, 2), (torch.ones(1, 2), torch.tensor([0])))
    assert sums["loss"][0].dtype == torch.float32


@pytest.mark.parametrize("name", ["cross_entropy", "mse", f"{MODULE}:mean"])
def test_no_value_is_read_back_from_the_device(name):
    # Meta tensors have no values, so reading one raises.
    output = torch.empty(4, 3, device="meta")
    target = torch.empty(4, device="meta", dtype=torch.long) if name == "cross_entropy" else output
    options = {"weight": WEIGHT} if name == "cross_entropy" else {}
    sums = objective(name, **options)(IDENTITY, (output, target))
    assert all(total.is_meta for total, _ in sums.values())


def test_batches_reach_the_model():
    def model(a, b):
        return SimpleNamespace(logits=a - b)

    a, b, target = torch.tensor([5.0]), torch.tensor([2.0]), torch.tensor([1.0])
    for batch in [(a, b, target), [a, b, target], {"b": b, "labels": target, "a": a}]:
        assert objective("mse")(model, batch)["loss"] == (4, 1)
    assert predict(model, (a, b)) == predict(model, {"a": a, "b": b, "y": target}) == 3
    assert predict(IDENTITY, a) == 5


def test_a_loss_of_the_batch_needs_no_target():
    reconstruction = objective(f"{MODULE}:reconstruction")
    x = torch.tensor([[1.0], [2.0]])
    assert reconstruction(lambda x: 2 * x, {"x": x})["loss"] == (5, 2)
    with pytest.raises(InputError, match=r"keys \['x'\], and so no target"):
        objective("mse")(IDENTITY, {"x": x})


@pytest.mark.parametrize(
    ("name", "output", "target", "message"),
    [
        ("cross_entropy", randn(2, 3), torch.tensor([0, 3]), "label 3 is out of range"),
        ("cross_entropy", randn(2, 3), torch.tensor([-1, 0]), "label -1 is out of range"),
        ("cross_entropy", randn(2, 3), randn(2), "must be integers"),
        ("cross_entropy", randn(2, 1), randn(2, 1), "set `loss: mse`"),
        ("cross_entropy", randn(2, 5, 3), torch.zeros(2, 5).long(), "classes on dimension 1"),
        ("cross_entropy", randn(2, 3), ["cat", "dog"], "tensors as targets"),
        ("cross_entropy", (randn(2, 3),), torch.tensor([0, 1]), "returned tuple"),
        (f"{MODULE}:unreduced", randn(2, 3), randn(2, 3), r"not Tensor of shape \[\[2, 3\]\]"),
    ],
)
def test_misfits_are_named(name, output, target, message):
    with pytest.raises(InputError, match=message):
        objective(name)(IDENTITY, (output, target))


class Tempered:
    """No module, but it has a weight."""

    def __init__(self):
        self.scale = nn.Parameter(torch.ones(()))

    def __call__(self, output, target):
        return F.mse_loss(self.scale * output, target)


TEMPERED = Tempered()


def test_the_weights_of_a_loss_that_is_no_module_are_found_and_may_be_copied():
    loss = Component(f"{__name__}:TEMPERED")
    assert Objective(loss).loss_module.scale is TEMPERED.scale
    copied = Objective(loss, copies_loss=True)
    copied(IDENTITY, (torch.ones(1), torch.zeros(1)))["loss"][0].backward()
    assert (copied.loss_module.scale.grad, TEMPERED.scale.grad) == (2, None)
    assert objective("cross_entropy", weight=WEIGHT).loss_module is None


class Heads:
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 2, bias=False)
        self.heads = [self.first, {"a.b": (nn.Linear(2, 2, bias=False),)}]
        self.perceptual = nn.Sequential(nn.Linear(2, 2)).eval()

    def __call__(self, output, target): ...


class HeadsModule(Heads, nn.Module):
    forward = Heads.__call__


@pytest.mark.parametrize("name", ["Heads", "HeadsModule"])
def test_a_losss_layers_are_trained_wherever_it_holds_them_unless_in_eval_mode(name):
    parameters = objective(f"{__name__}:{name}").loss_module.named_parameters()
    trained = [name for name, each in parameters if each.requires_grad]
    assert trained == ["first.weight", "heads_1_a_b_0.weight"]


SHARING = HeadsModule()


def test_a_layer_that_the_loss_shares_with_the_model_is_not_frozen():
    Objective(Component(f"{__name__}:SHARING"), model=SHARING.perceptual)
    assert all(each.requires_grad for each in SHARING.perceptual.parameters())


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyLoss"), reason="needs a newer torch")
def test_the_weights_of_torchs_own_losses_are_trained():
    loss = objective("LinearCrossEntropyLoss", in_features=3, num_classes=2).loss_module
    assert loss.linear.weight.requires_grad
    assert objective("BCEWithLogitsLoss", pos_weight=[2.0]).loss_module is None
