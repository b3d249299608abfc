"""Embeds captions with SigLIP's text tower. Only the fitting of the built-in models needs it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from faceage_jax.io import files
from faceage_jax.io.hub import Published
from faceage_jax.stored import feature_cache

_TOKENS = 64  # The text tower answers from its last token, so it needs the padding that it was trained with.


def embedded(published: Published, texts: Sequence[str]) -> Float[np.ndarray, "texts embedding"]:
    """Returns a unit vector for each text. They are kept in the feature cache."""
    name = files.fingerprint(["captions", published.sha256])
    cache = feature_cache.FeatureCache(feature_cache.default_folder(), name, f"captions of {published.repo}", np.inf)
    if missing := [text for text in texts if cache.get(files.fingerprint(text)) is None]:
        for text, vector in zip(missing, _computed(published, missing), strict=True):
            cache.put(files.fingerprint(text), (vector / np.linalg.norm(vector)).tobytes())
    return np.array([np.frombuffer(cache.get(files.fingerprint(text)) or b"", np.float32) for text in texts])


def _computed(published: Published, texts: list[str]) -> Float[np.ndarray, "texts embedding"]:
    import torch

    tokenizer, tower = _text_tower(published)
    tokens = tokenizer(texts, padding="max_length", max_length=_TOKENS, return_tensors="pt").input_ids
    with torch.no_grad():
        return torch.cat([tower(batch).pooler_output for batch in tokens.split(16)]).float().numpy()


@functools.cache
def _text_tower(published: Published) -> tuple[Any, Any]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(published.repo, revision=published.revision)
    tower = transformers.SiglipTextModel.from_pretrained(published.repo, revision=published.revision)
    return tokenizer, tower.eval()
