import pytest
import torch
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from torch import distributed
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from nnunet_axial.errors import InputError
from nnunet_axial.inference.architectures import build_network
from nnunet_axial.recipes.settings import AabtsRecipe
from nnunet_axial.training.losses import SegmentationLoss
from tests.tiny import configuration

WEIGHTS = (1, 0.5, 0.25, 0.125)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def regions(*shape):
    return (torch.rand(shape) < 0.3).float()


@pytest.mark.parametrize("ignores", [False, True])
def test_the_loss_follows_equations_9_to_11(ignores):
    outputs = [torch.randn(2, 3, *[3 * 2**level] * 3) for level in (3, 2, 1, 0)]
    target, annotated = regions(2, 3, 24, 24, 24), regions(2, 1, 24, 24, 24) if ignores else None
    chosen = annotated[:, 0] > 0 if ignores else ...
    expected = 0
    for weight, logits in zip(WEIGHTS, outputs, strict=True):
        predicted = F.interpolate(logits, (24, 24, 24), mode="trilinear").sigmoid()
        for region, positive in enumerate((1, 2, 5)):
            p, y = predicted[:, region][chosen], target[:, region][chosen]
            dice = 1 - 2 * (p * y).sum() / (p + y).sum()
            expected += weight * (dice + (-positive * y * p.log() - (1 - y) * (1 - p).log()).mean()) / 3
    loss = SegmentationLoss("dice-bce", WEIGHTS, 3, True, (1.0, 2.0, 5.0))
    torch.testing.assert_close(loss(outputs, target, annotated), expected)


def test_exclusive_labels_get_nnunets_loss_with_an_ignore_label():
    logits, labels = torch.randn(2, 4, 6, 6), torch.randint(5, (2, 1, 6, 6))
    dice = {"batch_dice": True, "smooth": 1e-5, "do_bg": False, "ddp": False}
    stock = DC_and_CE_loss(dice, {}, ignore_label=4, dice_class=MemoryEfficientSoftDiceLoss)
    target = (labels == torch.arange(4)[:, None, None]).float()
    found = SegmentationLoss("dice-ce", [1], 4, False)([logits], target, (labels != 4).float())
    torch.testing.assert_close(found, stock(logits, labels) + 1)  # nnU-Net's Dice term is -Dice


def test_focal_and_dice_alone():
    logits, target = torch.randn(2, 3, 6, 6), regions(2, 3, 6, 6)
    focal, dice = (SegmentationLoss(name, [1], 3, True)([logits], target) for name in ("focal", "dice"))
    torch.testing.assert_close(focal, sigmoid_focal_loss(logits, target, alpha=-1, reduction="mean"))
    stock = MemoryEfficientSoftDiceLoss(torch.sigmoid, batch_dice=True, smooth=1e-5, ddp=False)
    torch.testing.assert_close(dice, 1 + stock(logits, target))


@pytest.mark.parametrize("logit", [-1e4, 0, 1e4])
@pytest.mark.parametrize("annotated", [0.0, 1.0])
def test_an_empty_batch_has_a_finite_loss_and_gradient(logit, annotated):
    logits = torch.full((2, 3, 4, 4), float(logit), requires_grad=True)
    loss = SegmentationLoss("dice-bce", [1], 3, True)(
        [logits], torch.zeros(2, 3, 4, 4), torch.full((2, 1, 4, 4), annotated)
    )
    assert loss.isfinite() and torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_the_loss_has_no_graph_break():
    loss, arguments = (
        SegmentationLoss("dice-bce", WEIGHTS, 3, True),
        ([torch.randn(2, 3, 4, 4)], regions(2, 3, 8, 8)),
    )
    torch.testing.assert_close(
        torch.compile(loss, backend="eager", fullgraph=True)(*arguments), loss(*arguments)
    )


@pytest.mark.parametrize(
    ("name", "has_regions", "weight"),
    [("dice-ce", True, (1,)), ("focal", False, (1,)), ("dice-bce", True, (1, 2))],
)
def test_a_loss_that_does_not_fit_the_labels_is_refused(name, has_regions, weight):
    with pytest.raises(InputError, match="needs"):
        SegmentationLoss(name, [1], 3, has_regions, weight)


def loss_and_gradients(samples, wrap=lambda network: network):
    torch.manual_seed(0)
    network = build_network(AabtsRecipe(precision="fp32"), configuration("3d", (8, 8, 8)), 4, 3, True)
    image, target, wrapped = torch.randn(3, 4, 8, 8, 8), regions(3, 3, 8, 8, 8), wrap(network)
    loss = SegmentationLoss("dice-bce", WEIGHTS, 3, True)(wrapped(image[samples]), target[samples])
    loss.backward()
    return loss.detach(), [parameter.grad for parameter in network.parameters()]


def one_rank(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(
        loss_and_gradients(slice(rank, None, 2), torch.nn.parallel.DistributedDataParallel),
        f"{folder}/{rank}",
    )
    distributed.destroy_process_group()


def test_two_ranks_with_uneven_batches_equal_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (tmp_path,), nprocs=2)
    for rank in "01":
        torch.testing.assert_close(
            torch.load(tmp_path / rank), loss_and_gradients(slice(None)), rtol=1e-3, atol=1e-5
        )
