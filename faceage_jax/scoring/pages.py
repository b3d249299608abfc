"""Fills the templates of the HTML pages. A page is one file, with its images inside it and all text escaped."""

import base64
from typing import Any

import jinja2

from faceage_jax.data import shards
from faceage_jax.data.dataset import Dataset
from faceage_jax.faces.align import model_input


def render(page: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("faceage_jax.scoring", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["years"] = lambda value: "-" if value is None else f"{value:.2f}"
    templates.filters["share"] = lambda value: "-" if value is None else f"{value:.1%}"
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return templates.get_template(f"{page}.jinja").render(values)


def thumbnail(dataset: Dataset, row: int, side: int = 112) -> bytes:
    """Returns a row's face as a JPEG."""
    return shards.encode(model_input(shards.FaceSource(dataset.shards)[row], side))
