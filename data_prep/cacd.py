"""CACD: a folder of photos, and a MATLAB file whose celebrity ranks give the official split."""

import zlib
from pathlib import Path

import scipy.io

from faceage_jax.data.dataset import Description, Row
from faceage_jax.data_prep.source import Photo, Source, files_under, wrong_folder
from faceage_jax.errors import UserError
from faceage_jax.faces.listing import is_photo, name_key

_METADATA = "celebrity2000_meta.mat"
_FIELDS = ("name", "age", "identity", "rank")
_EXPECTED = f"{_METADATA} and CACD2000/<age>_<Name>_<number>.jpg"


def read(folder: Path) -> Source:
    found = files_under(folder, _EXPECTED)
    metadata = next((file for file in found if file.name == _METADATA), None)
    by_name = {name_key(file.name): file for file in found if is_photo(file)}
    if metadata is None or not by_name:
        raise wrong_folder(folder, _EXPECTED)
    try:
        has_header = metadata.stat().st_size >= 128  # Without one, SciPy raises TypeError.
        table = scipy.io.loadmat(metadata, simplify_cells=True).get("celebrityImageData", {}) if has_header else {}
    except (OSError, ValueError, NotImplementedError, zlib.error, scipy.io.matlab.MatReadError) as error:
        raise UserError(f"{metadata} is damaged ({error}). Download it again.") from error
    if not all(field in table for field in _FIELDS):
        raise UserError(f"{metadata} is not CACD's metadata. Download it again.")

    source = Source(Description("cacd", "official"))
    for name, age, identity, rank in zip(*(table[field].tolist() for field in _FIELDS), strict=True):
        part = "val" if rank <= 2 else "test" if rank <= 5 else "train"
        file = by_name.get(name_key(name)) or folder / name
        source.photos.append(Photo(file, Row(file.name, float(age), str(identity), part)))
    return source
