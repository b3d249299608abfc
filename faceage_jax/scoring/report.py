"""report.html, a self-contained page. It holds no file names, and no faces unless the user asks for them."""

import base64
from collections.abc import Iterator
from typing import Any

import jinja2
import numpy as np

from faceage_jax.ages import range_name
from faceage_jax.data import shards
from faceage_jax.data.dataset import Dataset
from faceage_jax.faces.align import model_input
from faceage_jax.scoring.charts import charts
from faceage_jax.scoring.headline import headline
from faceage_jax.scoring.predictions import Predictions


def render(metrics: dict[str, Any], predictions: Predictions | None, dataset: Dataset, faces: int = 0) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("faceage_jax.scoring", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["years"] = lambda value: "-" if value is None else f"{value:.2f}"
    templates.filters["share"] = lambda value: "-" if value is None else f"{value:.1%}"
    return templates.get_template("report.html.jinja").render(
        run=metrics["run"],
        test=metrics.get("test"),
        partial=metrics["partial"],
        headline=headline(metrics),
        charts=charts(metrics, predictions),
        faces=list(_worst_faces(predictions, dataset, faces)) if faces and predictions is not None else [],
    )


def _worst_faces(predictions: Predictions, dataset: Dataset, count: int) -> Iterator[tuple[str, str]]:
    source = shards.FaceSource(dataset.shards)
    for index in np.argsort(-np.abs(predictions.errors), kind="stable")[:count]:
        jpeg = shards.encode(model_input(source[predictions["dataset_row"][index]], 112))
        true, groups = range_name(*predictions.labels[index]), predictions.age_groups
        predicted = (
            groups[predictions["predicted_group"][index]] if groups else round(predictions["predicted_age"][index])
        )
        yield f"true {true}, estimated {predicted}", f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
