"""Writes the model card, which is README.md in a model folder."""

from collections.abc import Sequence
from typing import Any

from faceage_jax import wording
from faceage_jax.ages import AgeScale
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.headline import headline


def model_card(metrics: dict[str, Any], scale: AgeScale, calibration: Calibration) -> str:
    run = metrics["run"]
    basis = wording.people_or_photos(calibration.people, calibration.images)
    if scale.groups:
        intervals = "none: the model predicts an age group"
    elif calibration.calibrated:
        intervals = f"90%, calibrated on {basis}"
    else:
        intervals = f"uncalibrated: validation had exact ages for only {basis}"
    synthetic = " (synthetic drawings)" if run["synthetic"] else ""
    facts = {
        "Model": run["model"],
        "Started from": run["init"],
        "Data": f"{run['dataset']}{synthetic}",
        **({"Also": ", ".join(run["also"])} if "also" in run else {}),
        **({"Teacher": run["teacher"]} if "teacher" in run else {}),
        **({"Recipe": f"{run['recipe']}, seed {run['seed']}"} if run.get("epochs") != 0 else {}),
        "Range": str(scale),
        "Intervals": intervals,
    }
    for fold in metrics["folds"]:
        images = fold["train"] + sum(parts.get("train", 0) for parts in fold["also"].values())
        facts["Protocol"] = f"{run['protocol']}, fold {fold['fold']}, {images:,} training images"
    block = [*(f"{name + ':':<14}{value}" for name, value in facts.items()), "", *run.get("terms", ())]
    return f"""---
library_name: faceage-jax
tags: [age-estimation, jax]
---

# Age estimation model

{_indented(block + headline(metrics))}

## Use

    faceage predict --model=THIS_FOLDER photo.jpg

## Limits

- An estimate is a guess from appearance, not proof of age. Do not use it alone to decide on access,
  employment, asylum, policing or care.
- Scores and intervals hold for photos like the training data. Expect larger errors on ages, groups and
  cameras that were rare there. The model never answers outside its range.
- The model inherits the terms of its training data, of the weights it started from, and of any teacher.
- `seen.json` holds hashes of the photos, faces and subject ids that the model has seen, to keep them out of later
  scores. Someone who has a photo or an id can test whether it is listed. Prediction does not need the file.
"""


def recalibrated(card: str, summary: list[str], terms: Sequence[str]) -> str:
    """Adds a section to the base model's card, so that all its licence terms are kept."""
    head, use, rest = card.partition("\n## Use\n")
    missing = [line for line in terms if line not in card]
    remark = "The lines above describe the model before this calibration."
    return f"{head}\n## Calibration\n\n{remark}\n\n{_indented(summary + missing)}\n{use}{rest}"


def _indented(lines: list[str]) -> str:
    """Indents lines, so that Markdown shows the user's names in them as plain text."""
    return "\n".join(f"    {line}".rstrip() for line in "\n".join(lines).splitlines())
