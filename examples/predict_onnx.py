"""Estimates the age of the largest face in an upright, clear portrait, with OpenCV and ONNX Runtime alone.

faceage export --format=onnx --out=age.onnx
python examples/predict_onnx.py age.onnx face_detection_yunet_2023mar.onnx photo.jpg [AT_LEAST]
"""

import json
import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise ONNX Runtime reports to its maker.

import cv2
import numpy as np
import onnxruntime

# The five points in the wide view in which `faceage predict` looks for neighbours.
WIDE = (np.array([(93.5, 116), (161.5, 116), (127.5, 155), (99, 194), (156, 194)]) + 256) / 3


def find_landmarks(bgr, yunet):
    """Searches at the sizes that `faceage predict` does: other landmarks would give another age."""
    detector, size = cv2.FaceDetectorYN.create(yunet, "", (256, 256), 0.75), np.array(bgr.shape[1::-1])
    for scale in (192 / max(size), min(640 / max(size), 2 if max(size) < 320 else 1)):
        width, height = (max(1, round(side * scale)) for side in size)
        small, _ = halved(bgr, min(size / (width, height)))
        step = 1 / max(1, min(small.shape[1] // width, small.shape[0] // height))
        small = cv2.resize(cv2.resize(small, None, fx=step, fy=step, interpolation=cv2.INTER_AREA), (width, height))
        padded = cv2.copyMakeBorder(small, 32, 32 + -height % 32, 32, 32 + -width % 32, cv2.BORDER_CONSTANT)
        detector.setInputSize(padded.shape[1::-1])
        rows = detector.detect(padded)[1]  # Each is a box, five points and a score.
        if rows is not None and (areas := rows[:, 2] * rows[:, 3]).max() >= 48**2:
            return (rows[areas.argmax(), 4:14].reshape(5, 2) - 32) * size / (width, height)
    sys.exit("No face is large and clear enough.")


def align(bgr, landmarks, template, side):
    points, template = landmarks @ (1, 1j), np.array(template) @ (1, 1j)  # A similarity is a line in complex numbers.
    bgr, factor = halved(bgr, 0.5 / abs(np.polyfit(points, template, 1)[0]))
    points = (points + 0.5 + 0.5j) / factor - 0.5 - 0.5j
    zoom = np.clip(int(1 / abs(np.polyfit(points, template, 1)[0])), 1, 16)  # Warp large, then average down.
    turn, shift = np.polyfit(points, (template + 0.5 + 0.5j) * zoom - 0.5 - 0.5j, 1)
    warp = np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])
    return resize(cv2.warpAffine(bgr, warp, (side * zoom, side * zoom)), side)


def halved(bgr, most):
    """Shrinks a photo of over 2.5 megapixels by a power of two, up to `most`, and returns it with that factor."""
    factor = 1
    while 2 * factor <= most and bgr.shape[0] * bgr.shape[1] > 2_500_000:
        bgr, factor = cv2.resize(bgr, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), 2 * factor
    return bgr, factor


def hide_neighbours(face, template, wide, yunet):
    """Makes the other heads in an aligned face black. `wide` shows the same face with its points at WIDE."""
    rows = cv2.FaceDetectorYN.create(yunet, "", (256, 256), 0.55).detect(wide)[1]
    boxes = [] if rows is None else [(row[:2] + row[2:4] / 2, row[2:4]) for row in rows]  # Centres and sizes.
    usual = np.array([128, 132]), np.array([54, 70])
    own = next((box for box in boxes if iou(box, usual) > 0.5), usual)
    turn, shift = np.polyfit(np.array(template) @ (1, 1j), WIDE @ (1, 1j), 1)
    places = np.indices(face.shape[:2]).T @ (1, 1j) * turn + shift
    pixels, nearest = np.dstack([places.real, places.imag]), np.inf
    for box in boxes:
        if min(radii(own, box[0]), radii(box, own[0])) > 1:
            nearest = np.minimum(nearest, radii(box, pixels))
    depth = np.minimum(1.7 - nearest, radii(own, pixels) - 1)
    return (face * (1 - depth / 0.05).clip(0, 1)[..., None]).round().astype(np.uint8)


def radii(box, points):
    return 2 * np.linalg.norm((points - box[0]) / box[1], axis=-1)


def iou(one, other):
    overlap = np.min([(one[1] + other[1]) / 2 - abs(one[0] - other[0]), one[1], other[1]], axis=0)
    shared = overlap.clip(0).prod()
    return shared / (one[1].prod() + other[1].prod() - shared)


def resize(square, side):
    return cv2.resize(square, (side, side), interpolation=cv2.INTER_AREA if side < len(square) else cv2.INTER_LINEAR)


def predict(session, yunet, path, at_least):
    metadata = session.get_modelmeta().custom_metadata_map  # Other tools add entries, which need not be JSON.
    res, alignment, ages, calibrated = (json.loads(metadata[key]) for key in ("res", "alignment", "ages", "calibrated"))
    if alignment["method"] != "auto" or not ages or not ages[0] < at_least <= ages[1]:
        sys.exit(f"This needs a model of aligned faces, in years, that knows ages on both sides of {at_least}.")
    if (bgr := cv2.imread(path)) is None:
        sys.exit(f"OpenCV cannot read {path}.")
    landmarks = find_landmarks(bgr, yunet)
    face = align(bgr, landmarks, alignment["template"], alignment["side"])
    if alignment.get("hide_neighbours"):
        face = hide_neighbours(face, alignment["template"], align(bgr, landmarks, WIDE, 256), yunet)
    face = resize(face, round(res * 8 / 7))
    edge = (len(face) - res) // 2
    images = face[None, edge : edge + res, edge : edge + res, ::-1]  # The centre, as RGB.
    age, low, high, chances = session.run(["age", "low", "high", "p_at_least"], {"images": images})
    answer = {"age": age, "low": low, "high": high, f"p_at_least_{at_least}": chances[:, at_least - ages[0]]}
    return {name: round(value.item(), 3) for name, value in answer.items()} | {"calibrated": calibrated}


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    model, yunet, path, at_least = [*sys.argv[1:], "18"][:4]
    print(json.dumps(predict(onnxruntime.InferenceSession(model), yunet, path, int(at_least))))
