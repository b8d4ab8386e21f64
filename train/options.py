"""Resolution of a run's options into a config, a recipe and a network."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ..models import ModelConfig, TongueNet, build
from ..models.checkpoint import BUNDLED_CHECKPOINT, load_checkpoint, parse_config
from ..models.presets import get_preset
from ..runtimes.errors import TumambaError, format_parameter
from .loop import Initialization
from .recipes import Recipe, get_recipe

DEFAULT_ARCH = "tumamba-mobile"


@dataclass(frozen=True)
class TrainingOptions:
    """None takes the value of the resumed run, the fine-tuned model, the preset or the recipe."""

    arch: str | None = None
    size: int | None = None
    switches: tuple[str, ...] = ()
    init: str | None = None
    recipe: str | None = None
    epochs: int | None = None
    batch: int | None = None
    rate: float | None = None
    seed: int | None = None

    @cached_property
    def initial_net(self) -> TongueNet | None:
        """The model to fine-tune."""
        if self.init in (None, "imagenet", "random"):
            return None
        return load_checkpoint(BUNDLED_CHECKPOINT if self.init == "bundled" else str(self.init))

    def resolve_settings(self, saved: tuple[ModelConfig, Recipe] | None = None) -> tuple[ModelConfig, Recipe]:
        """Return the run's config and recipe. When resuming, the options must agree with those `saved`."""
        if saved:
            config, recipe = saved
        else:
            config = self.initial_net.config if self.initial_net else get_preset(self.arch or DEFAULT_ARCH)
            recipe = get_recipe(self.recipe or ("finetune" if self.initial_net else "default"))
        model_changes = _drop_none(arch=self.arch, size=self.size) | _parse_switches(self.switches, config)
        recipe_changes = _drop_none(epochs=self.epochs, batch=self.batch, rate=self.rate, seed=self.seed)
        if saved:
            _reject_changes(config, model_changes, "the resumed run")
            _reject_changes(recipe, recipe_changes | _drop_none(name=self.recipe), "the resumed run")
            return saved
        if self.initial_net:
            _reject_changes(config, model_changes, "the model to fine-tune")
        elif recipe.distillation_weight:
            raise TumambaError(
                f"The recipe {recipe.name} needs a trained model to start from. "
                f"Pass {format_parameter('init', 'bundled')} or a checkpoint's path."
            )
        if model_changes.get("encoder", getattr(config, "encoder", None)) != getattr(config, "encoder", None):
            # Pruned widths belong to the preset's encoder.
            model_changes = {key: () for key in asdict(config) if key == "encoder_widths"} | model_changes
        config = parse_config(asdict(config) | _drop_none(fit=recipe.fit) | model_changes)
        return config, replace(recipe, **recipe_changes)

    def build_network(self, config: ModelConfig, seed: int, resume: bool) -> tuple[TongueNet, Initialization]:
        """Return the network of `config` to train, and the origin of its weights."""
        torch.manual_seed(seed)
        if resume:
            return build(config), "resume"
        if self.initial_net:
            self.initial_net.config = config
            return self.initial_net, "checkpoint"
        pretrained = self.init != "random" and config.has_pretrained_encoder
        return build(config, pretrained), "encoder" if pretrained else "random"


def _drop_none(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _parse_switches(switches: tuple[str, ...], config: ModelConfig) -> dict[str, Any]:
    current = {name: value for name, value in asdict(config).items() if name != "arch"}
    changes = {}
    for switch in switches:
        name, _, text = switch.partition("=")
        if name not in current:
            raise TumambaError(f"{config.arch} has no switch {name!r}. Choose from {', '.join(current)}.")
        value_type = type(current[name])
        try:
            if value_type is tuple:
                value = tuple(json.loads(f"[{text.strip('[]()')}]"))
            else:
                value = text if value_type is str else json.loads(text.lower())
        except ValueError:
            value = None
        if type(value) is not value_type:
            example = json.dumps(current[name], separators=(",", ":")).strip('[]"')
            raise TumambaError(f"Cannot parse the switch {switch!r}: expected the form {name}={example}.")
        changes[name] = value
    return changes


def _reject_changes(settings: ModelConfig | Recipe, changes: dict[str, Any], source: str) -> None:
    for name, value in changes.items():
        if value != getattr(settings, name):
            raise TumambaError(
                f"Received {name}={value}, but {source} has {name}={getattr(settings, name)}. "
                "Omit that option, or start a new run."
            )
