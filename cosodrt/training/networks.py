"""Training of EGNet and SAC-Net, including their backbones, by their authors' recipes."""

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

_WEIGHT_DECAY = 5e-4


class _WholeNetworkTask(Task):
    """Trains a saliency network on mirrored samples. The statistics of its batch norms stay fixed."""

    rate_drops: tuple[float, ...] = ()
    """The shares of the run after each of which the learning rate is divided by ten."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings = job.settings
        if settings.weights:
            expected = registry.find(settings.model).weights
            network = self.from_state(weights.read_state(settings.weights, expected), settings.weights)
        else:
            network = self.from_imagenet(settings.architecture or settings.defaults.architectures[0])
        self.network = job.to_device(network)
        self.batch_norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
        self.views = job.mirrored_views(job.training, settings.seed)
        if job.validation.pairs:
            self.validation_views = job.mirrored_views(job.validation, None)

    @abstractmethod
    def from_state(self, state: State, origin: object) -> nn.Module:
        """Return the network with the tensors in `state`. Error messages name `origin` as their source."""

    @abstractmethod
    def from_imagenet(self, architecture: str) -> nn.Module:
        """Return a new network whose backbone has this architecture and ImageNet's weights."""

    def set_training_mode(self) -> None:
        super().set_training_mode()
        for norm in self.batch_norms:
            norm.eval()

    def rate_factor(self, step: int, steps: int) -> float:
        return 0.1 ** sum(step >= round(share * steps) for share in self.rate_drops)

    def saliency(self, batch: Batch) -> Tensor:
        return self.network(batch.image)


class EGNetTask(_WholeNetworkTask):
    """Trains EGNet on its saliency and edge outputs. The optimiser starts afresh whenever the learning rate drops."""

    network: EGNet
    rate_drops = (16 / 30, 25 / 30)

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
            imagenet.initialise_resnet(network.base, file, 50)
        else:
            imagenet.initialise_vgg16(network.base.base, file)
        return network

    def optimiser(self) -> torch.optim.Optimizer:
        for norm in self.batch_norms:
            norm.requires_grad_(False)
        rate = self.job.settings.rate or self.rate * (1 if isinstance(self.network.base, ResNet) else 0.4)
        trained = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        return torch.optim.Adam(trained, rate, weight_decay=_WEIGHT_DECAY, fused=True)

    def resets_optimiser(self, step: int, steps: int) -> bool:
        return self.rate_factor(step, steps) != self.rate_factor(step - 1, steps)

    def loss(self, batch: Batch, random: Generator) -> Tensor:
        with self.hardware.autocast(self.hardware.can_autocast_wide_kernels(batch)):
            logits, mask = self.network.supervised(batch.image), batch.masks[:, 0]
        edge = losses.edge_loss(logits.edge, mask)
        return sum((losses.summed_cross_entropy(logit, mask) for logit in logits.saliency), edge)


class SACNetTask(_WholeNetworkTask):
    """Trains SAC-Net at a constant learning rate, which is ten times as high in the new layers as in the backbone."""

    network: SACNet

    def from_state(self, state: State, origin: object) -> SACNet:
        return sacnet.from_state(state, origin)

    def from_imagenet(self, architecture: str) -> SACNet:
        file = imagenet.locate(imagenet.PUBLISHED[architecture], self.job.settings)
        deep = architecture == "resnet101"
        network = SACNet(101 if deep else 50)
        imagenet.initialise_resnet(network.base, file, 101 if deep else 50)
        return network

    def optimiser(self) -> torch.optim.Optimizer:
        slow: list[Tensor] = []
        fast: list[Tensor] = []
        for name, parameter in self.network.named_parameters():
            (slow if name.startswith("base.") or name.endswith(".slope") else fast).append(parameter)
        parameter_groups: list[dict[str, object]] = [{"params": slow}, {"params": fast, "lr": 10 * self.rate}]
        return torch.optim.Adam(parameter_groups, self.rate, weight_decay=_WEIGHT_DECAY, fused=True)

    def loss(self, batch: Batch, random: Generator) -> Tensor:
        mask = batch.masks[:, 0].round()
        sums = [losses.summed_cross_entropy(logit, mask) for logit in self.network.supervised(batch.image)]
        return torch.stack(sums).sum(0)
