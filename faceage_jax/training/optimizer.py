"""Defines the optimisers and schedules of both papers and of `recipe=tuned`."""

import dataclasses
from typing import Any

import optax
from jaxtyping import Array, ArrayLike, Float

from faceage_jax.errors import UserError
from faceage_jax.models.weights import Arrays, Role

_TICKS = 800_000  # Schedules run over a fixed length, so that one compiled step serves runs of any length.


@dataclasses.dataclass(frozen=True)
class OptimizerSpec:
    name: str
    learning_rate: float
    head_rate_scale: float
    momentum: float
    weight_decay: float
    clip_norm: float  # 0 is no clipping.
    schedule: str
    warmup: float  # Share of the run, for the cosine and linear schedules.
    plateau_patience: int
    plateau_floor: float
    plateau_checks: int  # Validations in an epoch, for the plateau schedule.
    stage_decay: float  # Each stage of the backbone learns at this share of the next one's rate.

    def __post_init__(self) -> None:
        if self.name not in ("adamw", "sgd"):
            raise UserError(f"optimizer.name is {self.name!r}. Choose adamw or sgd.")
        if self.schedule not in ("cosine", "linear", "steps", "plateau"):
            raise UserError(f"optimizer.schedule is {self.schedule!r}. Choose cosine, linear, steps or plateau.")
        if self.learning_rate <= 0 or self.warmup >= 1 or min(self.plateau_patience, self.plateau_checks) < 1:
            raise UserError(
                "Set optimizer.learning_rate above 0, warmup below 1, "
                "and plateau_patience and plateau_checks to 1 or more."
            )
        if not 0 < self.stage_decay <= 1:
            raise UserError(f"optimizer.stage_decay is {self.stage_decay}. Set it above 0, and to 1 at most.")

    def transformation(self, roles: dict[str, Role]) -> optax.GradientTransformation:
        """Returns the transformation from gradients to updates, at a learning rate of 1."""
        clip = optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity()
        if self.name == "sgd":
            descend = optax.chain(optax.add_decayed_weights(self.weight_decay), optax.sgd(1.0, self.momentum))
        else:
            decayed = {name: role.decays for name, role in roles.items()}
            descend = optax.adamw(1.0, self.momentum, weight_decay=self.weight_decay, mask=decayed)

        def scaled_by_part(updates: Any, params: Any) -> Arrays:
            return {
                name: updates[name] * (self.head_rate_scale if role.in_head else self.stage_decay**role.stages_above)
                for name, role in roles.items()
            }

        return optax.chain(clip, descend, optax.stateless(scaled_by_part))

    def rate(self, progress: Float[Array, ""]) -> ArrayLike:
        """Returns the learning rate once a share `progress` of the run is done, before any plateau cuts."""
        peak = int(self.warmup * _TICKS)
        if self.schedule == "cosine":
            schedule = optax.warmup_cosine_decay_schedule(0, self.learning_rate, peak, _TICKS)
        elif self.schedule == "linear":
            rise = optax.linear_schedule(0, self.learning_rate, peak)
            schedule = optax.join_schedules([rise, optax.linear_schedule(self.learning_rate, 0, _TICKS - peak)], [peak])
        elif self.schedule == "steps":  # The paper's cuts, at epochs 500 and 650 of 800.
            cuts = {_TICKS * 500 // 800: 0.1, _TICKS * 650 // 800: 0.1}
            schedule = optax.piecewise_constant_schedule(self.learning_rate, cuts)
        else:
            schedule = optax.constant_schedule(self.learning_rate)
        return schedule(progress * _TICKS)

    def plateau(self) -> optax.GradientTransformationExtraArgs:
        """Returns the plateau schedule. It receives each validation error, and its `scale` multiplies the rate."""
        floor = min(1.0, self.plateau_floor / self.learning_rate) if self.schedule == "plateau" else 1.0
        return optax.contrib.reduce_on_plateau(factor=0.5, patience=self.plateau_patience, min_scale=floor)
