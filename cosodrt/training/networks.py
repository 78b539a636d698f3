"""EGNet and SAC-Net, trained whole by their authors' recipes."""

from abc import abstractmethod

import torch
from numpy.random import Generator
from torch import Tensor, nn

from cosodrt.models import egnet, registry, sacnet, weights
from cosodrt.models.checkpoints import State
from cosodrt.models.egnet.network import EGNet
from cosodrt.models.resnet import ResNet
from cosodrt.models.sacnet.network import SACNet
from cosodrt.training import imagenet, losses
from cosodrt.training.hardware import Batch
from cosodrt.training.task import Job, Task
from cosodrt.training.views import MirroredViews

_DECAY = 5e-4


class _WholeNetwork(Task):
    drops: tuple[float, ...] = ()
    """The shares of the run after which the rate falls to a tenth."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings = job.settings
        if settings.weights:
            expected = registry.find(settings.model).weights
            network = self.from_state(weights.read_state(settings.weights, expected), settings.weights)
        else:
            network = self.from_imagenet(settings.architecture or settings.defaults.architectures[0])
        self.network = job.place(network)
        self.norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
        self.views = job.views(job.training, MirroredViews, settings.seed)
        if job.validation.pairs:
            self.held_out = job.views(job.validation, MirroredViews, None)

    @abstractmethod
    def from_state(self, state: State, origin: object) -> nn.Module: ...

    @abstractmethod
    def from_imagenet(self, architecture: str) -> nn.Module: ...

    def begin_epoch(self) -> None:
        super().begin_epoch()
        for norm in self.norms:
            norm.eval()

    def rate_factor(self, step: int, steps: int) -> float:
        return 0.1 ** sum(step >= round(share * steps) for share in self.drops)

    def saliency(self, batch: Batch) -> Tensor:
        return self.network(batch.image)


class EGNetTask(_WholeNetwork):
    network: EGNet
    drops = (16 / 30, 25 / 30)

    def from_state(self, state: State, origin: object) -> EGNet:
        return egnet.from_state(state, origin)

    def from_imagenet(self, architecture: str) -> EGNet:
        file = imagenet.locate(imagenet.PUBLISHED[architecture], self.job.settings)
        network = EGNet("vgg16" if architecture == "vgg16" else "resnet50")
        for module in network.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.normal_(module.weight, std=0.01)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        if isinstance(network.base, ResNet):
            imagenet.start_resnet(network.base, file, 50)
        else:
            imagenet.start_vgg16(network.base.base, file)
        return network

    def optimiser(self) -> torch.optim.Optimizer:
        for norm in self.norms:
            norm.requires_grad_(False)
        rate = self.job.settings.rate or self.rate * (1 if isinstance(self.network.base, ResNet) else 0.4)
        trained = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        return torch.optim.Adam(trained, rate, weight_decay=_DECAY, fused=True)

    def restarts(self, step: int, steps: int) -> bool:
        return self.rate_factor(step, steps) != self.rate_factor(step - 1, steps)

    def loss(self, batch: Batch, random: Generator) -> Tensor:
        with self.hardware.autocast(self.hardware.mixes_wide_kernels(batch)):
            logits, mask = self.network.supervised(batch.image), batch.masks[:, 0]
        edge = losses.edge_entropy(logits.edge, mask)
        return sum((losses.summed_entropy(logit, mask) for logit in logits.saliency), edge)


class SACNetTask(_WholeNetwork):
    network: SACNet

    def from_state(self, state: State, origin: object) -> SACNet:
        return sacnet.from_state(state, origin)

    def from_imagenet(self, architecture: str) -> SACNet:
        file = imagenet.locate(imagenet.PUBLISHED[architecture], self.job.settings)
        deep = architecture == "resnet101"
        network = SACNet(101 if deep else 50)
        imagenet.start_resnet(network.base, file, 101 if deep else 50)
        return network

    def optimiser(self) -> torch.optim.Optimizer:
        slow: list[Tensor] = []
        fast: list[Tensor] = []
        for name, parameter in self.network.named_parameters():
            (slow if name.startswith("base.") or name.endswith(".slope") else fast).append(parameter)
        groups: list[dict[str, object]] = [{"params": slow}, {"params": fast, "lr": 10 * self.rate}]
        return torch.optim.Adam(groups, self.rate, weight_decay=_DECAY, fused=True)

    def loss(self, batch: Batch, random: Generator) -> Tensor:
        mask = batch.masks[:, 0].round()
        sums = [losses.summed_entropy(logit, mask) for logit in self.network.supervised(batch.image)]
        return torch.stack(sums).sum(0)
