"""The state that a training step changes: the network, its optimizer and its moving average."""

import copy
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ..models import TongueNet
from ..models.checkpoint import read_tensors, write_tensors
from .batches import Batch
from .distillation import compute_training_loss, predict_with_features
from .recipes import Recipe

WARM_UP_FRACTION = 0.03
MAX_GRADIENT_NORM = 2.0


def group_parameters(net: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Build optimizer groups whose `encoder` key marks the encoder's. Vectors and A get no `weight_decay`."""
    groups: dict[tuple[bool, bool], list[Tensor]] = {}
    for name, parameter in net.named_parameters():
        is_decayed = parameter.dim() > 1 and "A_log" not in name
        groups.setdefault((".encoder." in name, is_decayed), []).append(parameter)
    return [
        {"params": parameters, "encoder": is_encoder, "weight_decay": weight_decay * is_decayed}
        for (is_encoder, is_decayed), parameters in groups.items()
    ]


def compute_learning_rate(recipe: Recipe, step: int, step_count: int) -> float:
    """Evaluate `recipe`'s schedule at `step`, counted from 0, of `step_count`."""
    if recipe.schedule == "constant":
        return recipe.rate
    return recipe.rate * min((step + 1) / math.ceil(WARM_UP_FRACTION * step_count), 1 - step / step_count)


class MovingAverage:
    """An exponential moving average of `net`'s weights and batch-norm statistics, with maximum `decay`."""

    def __init__(self, net: TongueNet, decay: float) -> None:
        self.net, self.decay = copy.deepcopy(net).eval().requires_grad_(False), decay
        self.tensors, self._source = _list_float_tensors(self.net), net

    def update(self, step: int) -> None:
        # Listed at each step: moving a module, as `Accelerator.prepare` does, replaces its buffers.
        source_tensors = _list_float_tensors(self._source)
        get_ema_multi_avg_fn(min(self.decay, step / (step + 9)))(self.tensors, source_tensors, step)


def _list_float_tensors(net: nn.Module) -> list[Tensor]:
    return [x for x in net.state_dict().values() if x.is_floating_point()]


class Trainer:
    """Trains one network, step by step.

    Args:
        net: The network, which is moved to the accelerator's device.
        recipe: The hyperparameters. If it distills, the teacher is a frozen copy of `net` as given.
        accelerator: The device, precision and process group.
        pretrained: Whether the encoder has trained weights, and so learns at `recipe.encoder_rate`.
    """

    def __init__(self, net: TongueNet, recipe: Recipe, accelerator: Accelerator, pretrained: bool) -> None:
        self.recipe, self.accelerator = recipe, accelerator
        self.net = net.to(accelerator.device, memory_format=torch.channels_last).train()  # pyright: ignore
        self.average = MovingAverage(net, recipe.ema)
        self.teacher = copy.deepcopy(self.average.net) if recipe.distillation_weight else None
        for module in net.modules():
            if recipe.freeze_statistics and isinstance(module, nn.BatchNorm2d):
                module.eval()
        self.encoder_rate = recipe.encoder_rate if pretrained else 1.0
        optimizer = torch.optim.AdamW(group_parameters(net, recipe.weight_decay), fused=True)
        self.wrapped_net, self.optimizer = accelerator.prepare(net, optimizer)
        self.step = 0

    def train_step(self, batch: Batch, step_count: int) -> float:
        """Take the next of `step_count` steps on `batch`, and return the loss averaged over processes."""
        recipe, accelerator = self.recipe, self.accelerator
        rate = compute_learning_rate(recipe, self.step, step_count)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * (self.encoder_rate if group["encoder"] else 1)
        torch.manual_seed(hash((recipe.seed, self.step, accelerator.process_index)))  # for dropout
        batch = Batch(*(x.to(accelerator.device, non_blocking=True) for x in batch))
        with accelerator.autocast():
            target = None if self.teacher is None else predict_with_features(self.teacher, batch.images)
        prediction = predict_with_features(self.net, batch.images, self.wrapped_net)
        loss = compute_training_loss(prediction, target, batch, recipe)
        accelerator.backward(loss)
        if recipe.schedule == "linear":
            accelerator.clip_grad_norm_(self.net.parameters(), MAX_GRADIENT_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        self.average.update(self.step)
        return float(accelerator.reduce(loss.detach(), "mean"))  # pyright: ignore[reportArgumentType]

    def has_finite_weights(self) -> bool:
        """Check the weights of every process."""
        non_finite_count = torch.stack([~x.isfinite().all() for x in self.average.tensors]).sum()
        return not self.accelerator.reduce(non_finite_count, "sum")

    def save_state(self, path: Path, **fields: Any) -> None:
        """Write all that resuming needs to `path`, with the JSON values `fields`."""
        parts = {name: net.state_dict() for name, net in self._get_networks().items()}
        parts |= {str(index): moments for index, moments in self.optimizer.state_dict()["state"].items()}
        tensors = {f"{part}/{name}": x for part, named in parts.items() for name, x in named.items()}
        scaler = self.accelerator.scaler
        fields |= {
            "config": asdict(self.net.config),
            "recipe": asdict(self.recipe),
            "step": self.step,
            "encoder_rate": self.encoder_rate,
            "scaler": scaler and scaler.state_dict(),
        }
        write_tensors(path, tensors, fields)

    def load_state(self, path: Path) -> dict[str, Any]:
        """Restore the state in `path`, and return its fields, those given to `save_state` included."""
        tensors, fields = read_tensors(path)
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            part, name = key.split("/")
            parts.setdefault(part, {})[name] = tensor
        for name, net in self._get_networks().items():
            net.load_state_dict(parts.pop(name))
        # The fused optimizer pairs elements by memory offset, so moments need their weight's layout.
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        state = {
            int(index): {
                name: x if name == "step" else torch.empty_like(weights[int(index)]).copy_(x)
                for name, x in moments.items()
            }
            for index, moments in parts.items()
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
        if self.accelerator.scaler and fields["scaler"]:
            self.accelerator.scaler.load_state_dict(fields["scaler"])
        self.step, self.encoder_rate = fields["step"], fields["encoder_rate"]
        return fields

    def _get_networks(self) -> dict[str, TongueNet]:
        networks = {"net": self.net, "average": self.average.net, "teacher": self.teacher}
        return {name: net for name, net in networks.items() if net is not None}
