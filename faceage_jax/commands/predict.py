"""`faceage predict` prints the age of each face in photos and videos."""

import argparse
import collections
import itertools
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

import tqdm

from faceage_jax import wording
from faceage_jax.commands import annotate, formats, loading, pictures
from faceage_jax.commands.formats import Outcome
from faceage_jax.errors import UserError
from faceage_jax.faces import listing
from faceage_jax.faces.decode import UnreadablePhoto
from faceage_jax.inference import age_fields
from faceage_jax.inference.age_check import Rule
from faceage_jax.inference.answers import OUTLIER, Answers, Face
from faceage_jax.inference.estimator import AgeEstimator, read_model
from faceage_jax.inference.onnx_backend import NO_EXPLANATIONS
from faceage_jax.scoring import out_of_distribution
from faceage_jax.stored import model_info
from faceage_jax.stored.model_info import ModelInfo

SOME_UNREADABLE = 3

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    if args.embedding and args.format != "jsonl":
        raise UserError("--embedding needs --format=jsonl.")
    if args.explain and model_info.is_export(args.model):
        raise UserError(NO_EXPLANATIONS)
    model = read_model(args.model)
    age_fields.thresholds(args.at_least, model.scale)
    loading.warn_of_limits(model)
    _warn_of_a_cautious_check(model, args)
    with loading.estimator(model, args.detector) as estimator:
        return predict_files(estimator, args)


def predict_files(estimator: AgeEstimator, args: argparse.Namespace) -> int:
    """Prints and draws the results with any backend, and returns the exit status."""
    # The files are listed before anything is drawn, so that copies in an input folder are not read back.
    paths = [photo for path in args.paths for photo in listing.photos_at(path)]
    drawn, explained = (pictures.PictureFolder(folder) if folder else None for folder in (args.draw, args.explain))
    names = formats.field_names(estimator.model, args.at_least or ())
    write = formats.FORMATS[args.format](names, args.age_check is not None)

    failed, doubts, outcomes = 0, collections.Counter[str | None](), _outcomes(estimator, paths, args)
    for outcome in tqdm.tqdm(outcomes, total=len(paths), unit="file", delay=10, disable=sys.stdout.isatty() or None):
        write(outcome)
        doubts.update(answer.doubt for answer in outcome.answers)
        if outcome.error:
            failed += 1
            log.error("%s: %s", wording.one_line(outcome.path), outcome.error)
        elif drawn:
            annotate.copy_into(drawn, outcome)
        for number, face in enumerate(outcome.answers, start=1):
            if explained and isinstance(face, Face):
                with explained.new(f"{Path(outcome.path).stem}.face{number}", ".png") as file:
                    file.write(pictures.explanation_png(face, estimator.explain(face), estimator.model.scale))
    if note := out_of_distribution.note(doubts[OUTLIER], doubts.total()):
        log.warning("%s", note)
    if failed:
        log.error("%d of %s could not be read.", failed, wording.count_of(len(paths), "file"))
    return SOME_UNREADABLE if failed else 0


def _outcomes(estimator: AgeEstimator, paths: list[str], args: argparse.Namespace) -> Iterator[Outcome]:
    asked = {name: getattr(args, name) for name in ("at_least", "age_check", "false_accepts")}
    for are_videos, group in itertools.groupby(paths, lambda path: listing.is_video(Path(path))):
        if not are_videos:
            results = estimator.predict_many(group, **asked, cropped=args.cropped, embedding=args.embedding)
            yield from (Outcome(path or "", faces, faces.skipped, error) for path, faces, error in results)
            continue
        for path in group:
            try:
                tracks = estimator.predict_video(path, **asked)
            except UnreadablePhoto as error:
                rule = Rule.of(estimator.model, args.age_check, args.false_accepts)
                yield Outcome(path, rule.decided(Answers(), str(error)), error=str(error), video=True)
            else:
                yield Outcome(path, tracks, tracks.skipped, video=True)


def _warn_of_a_cautious_check(model: ModelInfo, args: argparse.Namespace) -> None:
    challenge = Rule.of(model, args.age_check, args.false_accepts).challenge
    if challenge and not challenge.supported:
        log.warning(
            f"A rate of {args.false_accepts:g} needs the estimates of {1 / args.false_accepts - 1:,.0f} people near "
            f"{args.age_check}, and this model stores {challenge.people:,}. So it takes the cautious challenge age "
            f"{challenge.age}, whose rate is not known. Run `faceage calibrate` on photos of people near that limit."
        )
