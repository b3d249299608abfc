"""`faceage predict`."""

import argparse
import logging
import sys
from pathlib import Path

import tqdm

from faceage_jax import wording, xla
from faceage_jax.commands import formats, pictures
from faceage_jax.faces import decode, listing
from faceage_jax.inference.estimator import AgeEstimator
from faceage_jax.stored.model_folder import SavedModel

SOME_UNREADABLE = 3

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    xla.dispatch_in_turn()
    with xla.compilation_cache():
        return _predict(args)


def _predict(args: argparse.Namespace) -> int:
    estimator = AgeEstimator.load(args.model, detector=args.detector)
    estimator.check_threshold(args.at_least)
    _warn_of_limits(estimator.model)
    # Listed before anything is drawn, so that copies written into an input folder are not read back.
    paths = [photo for path in args.paths for photo in listing.photos_at(path)]
    scale = estimator.model.architecture.scale
    drawn, explained = (pictures.PictureFolder(folder) if folder else None for folder in (args.draw, args.explain))
    write = formats.FORMATS[args.format](formats.field_names(estimator.model, args.at_least))

    failed = 0
    results = estimator.predict_many(paths, at_least=args.at_least, cropped=args.cropped)
    for result in tqdm.tqdm(results, total=len(paths), unit="photo", delay=10, disable=sys.stdout.isatty() or None):
        write(result)
        path = Path(result.path or "")
        if result.error:
            failed += 1
            log.error("%s: %s", formats.printable(str(path)), result.error)
        elif drawn:
            drawn.add(path.stem, ".jpg", pictures.annotated_jpeg(decode.read_photo(path), result.faces))
        if explained:
            for number, face in enumerate(result.faces, start=1):
                picture = pictures.explanation_png(face, estimator.explain(face), scale)
                explained.add(f"{path.stem}.face{number}", ".png", picture)
    if failed:
        log.error("%d of %s could not be read.", failed, wording.count_of(len(paths), "file"))
    return SOME_UNREADABLE if failed else 0


def _warn_of_limits(model: SavedModel) -> None:
    if model.record["run"]["synthetic"]:
        log.warning("This model was trained on synthetic drawings. Its ages for real faces mean nothing.")
    if not model.calibration.calibrated and not model.architecture.scale.groups:
        basis = wording.people_or_photos(model.calibration.people, model.calibration.images)
        log.warning("Intervals are uncalibrated: validation had exact ages for only %s.", basis)
    if model.alignment.method == "none":
        log.warning("This model was trained with --align=none, so each photo is taken whole as one face.")
