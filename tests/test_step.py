import dataclasses

import numpy as np
from flax import nnx
from support import ABC_SWIN, CA_XTREE, normal

from faceage_jax.ages import AgeScale
from faceage_jax.data.dataset import data_root
from faceage_jax.data.pipeline import Batch
from faceage_jax.distributed import mesh
from faceage_jax.experiments.setup.load_config import load_config
from faceage_jax.experiments.setup.plan import make_plan, steps_of
from faceage_jax.models.interface import Compute
from faceage_jax.models.weights import Weights, blank_model, weights_of
from faceage_jax.training.step import RunConstants, compiled

RANDOM = np.random.default_rng(0)
BATCH = Batch(
    RANDOM.integers(0, 256, (8, 28, 28, 3), np.uint8), np.float32([[3, 3], [20, 30], [65, 122], *[[41.5, 41.5]] * 5])
)
OTHER_INPUTS = np.zeros(8, np.uint8), RunConstants(np.uint32(0), np.int32(10))


def plan_of(config):
    return make_plan(load_config(f"{config},recipe=paper", {"optimizer.learning_rate": "0.1"}), data_root())


def one_step(plan, **changes):
    functions = compiled(dataclasses.replace(plan.steps, **changes))
    before = mesh.to_host(plan.start.weights(BATCH.labels[:, 0]))
    state = functions.begin(mesh.replicate(before))
    after, logs, *_ = functions.train(state, BATCH, *OTHER_INPUTS)
    assert all(leaf.is_deleted() for leaf in state.weights.params.values()), "the state was not donated"
    return before, mesh.to_host(after.weights), logs


def test_accumulation_and_remat_change_nothing_and_the_branch_learns_from_the_age_loss():
    plan = plan_of(ABC_SWIN)
    backbone = dataclasses.replace(plan.architecture.backbone, diversity_weight=0.0, drop_path=0.3)
    same = {
        "architecture": dataclasses.replace(plan.architecture, backbone=backbone),
        "optimizer": dataclasses.replace(plan.steps.optimizer, weight_decay=0.0, learning_rate=1.0),
    }
    before, plain, _ = one_step(plan, **same)
    _, frugal, _ = one_step(plan, **same, accumulate=2, compute=Compute(remat=True))
    for name, array in plain.params.items():
        np.testing.assert_allclose(frugal.params[name], array, atol=1e-6, err_msg=name)
        assert (array != before.params[name]).any(), f"{name} got no gradient"


def test_bfloat16_keeps_float32_weights_and_the_optimiser_leaves_the_trees_alone():
    plan = plan_of(CA_XTREE)
    before, after, logs = one_step(plan, accumulate=2, compute=Compute("bfloat16", remat=True))
    assert {array.dtype for array in [*after.params.values(), logs["loss"]]} == {np.dtype("float32")}
    assert np.isfinite(logs["gradient_norm"])
    for name, array in after.state.items():
        assert (array == before.state[name]).all() == name.startswith("head."), name
    assert (
        "micro-batch of 32" in dataclasses.replace(plan, steps=dataclasses.replace(plan.steps, accumulate=2)).notes()[0]
    )


def test_the_leaves_are_fitted_to_the_images_of_the_last_steps():
    # Only the head learns, so its inputs are the features themselves.
    steps = steps_of(load_config(f"{CA_XTREE},train_blocks=0", {"model.forest.update_samples": 12}), AgeScale())
    steps = dataclasses.replace(steps, accumulate=2)
    functions, model = compiled(steps), blank_model(steps.architecture)
    head = weights_of(steps.architecture.head.build(model.backbone.width, AgeScale(), nnx.Rngs(0)))
    weights = Weights(*({f"head.{name}": array for name, array in part.items()} for part in head))
    state, seen = functions.begin(mesh.replicate(weights)), []
    for step, count in enumerate((8, 12)):
        batch = Batch(normal(step, 8, model.backbone.width), BATCH.labels + step)
        seen.insert(0, batch[:2])
        state, *_, newest = functions.train(state, batch, *OTHER_INPUTS)
        state = state._replace(recent=functions.remember(state.recent, newest))
        features, labels = (np.concatenate(parts)[:count] for parts in zip(*seen, strict=True))
        outputs = functions.outputs(state.weights, features)
        expected = functions.refit(state.weights, outputs, labels, np.ones(count, bool))
        fitted = functions.refit_on_recent(state.weights, state.recent)
        assert (expected["head.leaf_mean"] != state.weights.state["head.leaf_mean"]).any()
        for name, array in expected.items():
            np.testing.assert_allclose(fitted[name], array, atol=1e-4, err_msg=name)
