"""Defines what all configs share: the choices after the colon, and every field with its default."""

import dataclasses
import re
from collections.abc import Mapping

from ml_collections import ConfigDict, config_dict

from faceage_jax.data.augment import Augmentation
from faceage_jax.errors import Unavailable, UserError
from faceage_jax.models import registry
from faceage_jax.runtime.xla import COMPILATION_CACHE
from faceage_jax.stored import feature_cache, model_info

Options = str | Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class Choices:
    """Holds the choices after the colon. None leaves a choice to the config's recipe or to the data set."""

    dataset: str = "demo"
    size: str | None = None
    res: int | None = None
    recipe: str = "tuned"
    epochs: int | None = None
    protocol: str | None = None
    fold: int = 0
    batch: int | None = None
    seed: int = 0
    init: str | None = None
    head: str | None = None
    train_blocks: str | None = None
    also: str = ""
    teacher: str = ""


CHOICES = tuple(field.name for field in dataclasses.fields(Choices))
_LEAST = {"res": 1, "epochs": 1, "batch": 1, "fold": 0, "seed": 0}


def split_options(options: Options) -> dict[str, str]:
    """Turns `dataset=fgnet,fold=3` into a dictionary."""
    if not isinstance(options, str):
        return dict(options)
    pairs = [item.partition("=") for item in options.split(",") if item.strip()]
    for key, equals, _ in pairs:
        if not equals:
            raise UserError(f"The config choice {key!r} has no value. Write choices as key=value,key=value.")
    return {key.strip(): value.strip() for key, _, value in pairs}


def parse_choices(options: Options) -> Choices:
    values: dict = split_options(options)
    for key, text in values.items():
        if key in _LEAST:
            if not (text.isdecimal() and _LEAST[key] <= int(text) < 2**31):
                raise UserError(f"{key} is {text!r}. Set it to a whole number, {_LEAST[key]} or more.")
            values[key] = int(text)
    choices = Choices(**values)
    if choices.recipe not in ("tuned", "paper"):
        raise UserError(f"There is no recipe {choices.recipe!r}. Choose tuned or paper.")
    if not re.fullmatch("all|[0-9]{1,4}", choices.train_blocks or "all"):
        raise UserError(f"train_blocks is {choices.train_blocks!r}. Set it to a whole number, or to all.")
    return choices


def names_model(init: str | None) -> bool:
    """Tells a trained model from weights for the backbone alone."""
    return not re.fullmatch(r"|random|imagenet|pretrained|(timm|google)/.*|.*\.safetensors", init or "")


def model_in(init: str | None) -> model_info.ModelInfo | None:
    """Reads the metadata of the trained model that `init` names, if there is one."""
    try:
        return model_info.load(init) if init and names_model(init) else None
    except Unavailable:
        raise
    except UserError:  # A stored run may know the name. Otherwise the fault is reported when the weights are loaded.
        return None


def sized_like(source: model_info.ModelInfo | None, backbone: str, choices: Choices) -> Choices:
    """Fills in the size and resolution of the model in `init`, if it has this backbone."""
    if not source or (own := source.record["architecture"]["backbone"])["name"] != backbone:
        return choices
    return dataclasses.replace(choices, size=choices.size or own["size"], res=choices.res or source.res)


def base_config(name: str, choices: Choices, *, epochs: int, batch: int) -> ConfigDict:
    """Returns every field with its default. `epochs` and `batch` are the recipe's, in case the user sets none.

    A new field's default here must behave as before the field existed, because stored runs get it. Recipes may
    then set another value.
    """
    size = size_of(choices)
    nano = size == "nano"
    config = ConfigDict()
    config.name = name
    config.extends = name  # The built-in config that this one starts from, even if it is renamed.
    config.note = ""  # It is shown with every score.
    config.dataset = choices.dataset
    config.also = choices.also  # Additional data sets to train on, joined by +.
    config.teacher = choices.teacher  # A model to distil.
    config.teacher_weight = 0.5  # Its share of a labelled photo's loss.
    config.size = size
    config.res = choices.res or (56 if nano else 224)
    config.recipe = choices.recipe
    config.epochs = choices.epochs or epochs
    config.protocol = choices.protocol or ""  # Empty is the data set's own.
    config.fold = choices.fold
    # A share of the people who are not tested. None means the given validation part, or else a tenth.
    # With 0 there is no validation, and the last epoch is kept.
    config.validation_share = config_dict.placeholder(float)
    # Above 1, a small run trains on everyone, and calibrates by cross-fitting with this number of folds.
    config.cross_fit = 0
    config.batch = choices.batch or batch
    config.seed = choices.seed
    config.init = choices.init or ("random" if nano else "imagenet")
    # If true, equal subject ids in `dataset`, `also` and the data of `init` and `teacher` are different people.
    config.unrelated_ids = False
    config.train_blocks = choices.train_blocks or "all"
    config.views = 1  # With frozen blocks, the views of each training photo: the centre crop, then augmented ones.

    config.model = ConfigDict()
    config.model.backbone = "abc_swin"
    config.model.head = "softmax"
    config.model.min_age = config_dict.placeholder(int)  # None is the data set's own.
    config.model.max_age = config_dict.placeholder(int)
    config.model.flip_average = False
    config.model.median = False
    config.model.classes = choices.recipe == "paper"  # Where the labels are age groups, learn those and not years.
    add_part_sections(config)
    if nano:
        config.model.forest.hidden = 256

    config.optimizer = dict(
        name="sgd",
        learning_rate=0.0,
        head_rate_scale=1.0,
        stage_decay=1.0,
        momentum=0.9,
        weight_decay=0.0,
        clip_norm=0.0,
        schedule="cosine",
        warmup=0.0,
        plateau_patience=10,
        plateau_floor=0.01,
        plateau_checks=1,
    )
    config.refit_before_validation = False  # For a head with a periodic update, such as the forest.
    config.refit_from_steps = False  # Until the last step, that update reuses recent features and draws no images.
    config.augment = dataclasses.asdict(Augmentation())
    config.face_zoom = 1.0  # Above 1, the model sees a closer crop of each aligned face.

    # Nothing under `runtime` is part of a run's identity: all of it may change on resume.
    config.runtime = dict(
        dtype="auto",  # bfloat16 on accelerators; on a CPU mixed if it multiplies bfloat16, else float32.
        accumulate=1,
        remat=False,
        workers=0,  # Input threads; 0 suits the machine.
        input_processes=config_dict.placeholder(int),  # In place of threads, for training. None suits the machine.
        checkpoint_steps=50 if nano else 0,
        checkpoint_minutes=5.0,
        log_steps=10,
        profile_steps=0,
        compilation_cache=COMPILATION_CACHE,  # Empty turns it off.
        feature_cache=feature_cache.default_folder(),  # Empty turns it off.
        score_test=True,  # Turn it off while tuning, so that no test score can steer you.
        report_faces=0,  # Faces with the largest errors to show in report.html.
        callback=None,  # A function of a step and its scalars, for an experiment tracker. It is not stored.
    )
    return config


def add_part_sections(config: ConfigDict) -> None:
    """Adds a section for each registered backbone and head, with the fields of its spec."""
    for name, spec in (registry.specs("backbone") | registry.specs("head")).items():
        if name not in config.model:
            config.model[name] = registry.defaults(spec)


def size_of(choices: Choices) -> str:
    return choices.size or ("nano" if choices.dataset == "demo" else "base")


def use_tuned_recipe(config: ConfigDict, rate_at_batch_32: float, degraded: bool = True) -> None:
    """Sets the parts of `recipe=tuned` that do not depend on the paper."""
    config.optimizer.update(
        name="adamw",
        weight_decay=0.05,
        clip_norm=1.0,
        schedule="linear",
        warmup=0.1,
    )
    # A lazy reference, so that the rate also follows a batch that a config file sets afterwards.
    config.optimizer.learning_rate = (config.get_ref("batch").to_float() / 32) ** 0.5 * rate_at_batch_32
    config.augment.update(rotate=5.0, zoom=0.05, light=0.2, grey=0.1)
    if degraded and config.size != "nano":
        config.augment.update(low_res=0.15, blur=0.15, jpeg=0.15, dark=0.1)
    config.update(refit_before_validation=True, refit_from_steps=True)
    if config.size != "nano" and config.res <= 172:  # Above that, the stored faces have no more detail to give.
        config.face_zoom = 1.3
    config.model.median = True
    config.model.softmax.l1_weight = 0.1
    config.model.forest.update(
        min_spread=2.0, likelihood_weight=0.02, ordered=True, update_every=max(50, 1600 // config.batch)
    )
