"""Estimates the age of the largest face in an upright, clear portrait, with OpenCV and ONNX Runtime alone.

faceage export --format=onnx --out=age.onnx
python examples/predict_onnx.py age.onnx face_detection_yunet_2023mar.onnx photo.jpg [AT_LEAST]
"""

import json
import sys

import cv2
import numpy as np
import onnxruntime


def find_landmarks(bgr, yunet):
    """Searches at the sizes that `faceage predict` does: other landmarks would give another age."""
    detector, size = cv2.FaceDetectorYN.create(yunet, "", (256, 256), 0.75), np.array(bgr.shape[1::-1])
    for scale in (192 / max(size), min(640 / max(size), 2 if max(size) < 320 else 1)):
        width, height = (max(1, round(side * scale)) for side in size)
        step = 1 / max(1, min(size // (width, height)))
        small = cv2.resize(cv2.resize(bgr, None, fx=step, fy=step, interpolation=cv2.INTER_AREA), (width, height))
        padded = cv2.copyMakeBorder(small, 32, 32 + -height % 32, 32, 32 + -width % 32, cv2.BORDER_CONSTANT)
        detector.setInputSize(padded.shape[1::-1])
        rows = detector.detect(padded)[1]  # Each is a box, five points and a score.
        if rows is not None and (areas := rows[:, 2] * rows[:, 3]).max() >= 48**2:
            return (rows[areas.argmax(), 4:14].reshape(5, 2) - 32) * size / (width, height)
    sys.exit("No face is large and clear enough.")


def align(bgr, landmarks, template, side):
    points, template = landmarks @ (1, 1j), np.array(template) @ (1, 1j)  # A similarity is a line in complex numbers.
    zoom = np.clip(int(1 / abs(np.polyfit(points, template, 1)[0])), 1, 16)  # Warp large, then average down.
    turn, shift = np.polyfit(points, (template + 0.5 + 0.5j) * zoom - 0.5 - 0.5j, 1)
    warp = np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])
    return resize(cv2.warpAffine(bgr, warp, (side * zoom, side * zoom)), side)


def resize(square, side):
    return cv2.resize(square, (side, side), interpolation=cv2.INTER_AREA if side < len(square) else cv2.INTER_LINEAR)


def predict(session, yunet, path, at_least):
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    res, alignment, ages = about["res"], about["alignment"], about["ages"]
    if alignment["method"] != "auto" or not ages or not ages[0] < at_least <= ages[1]:
        sys.exit(f"This needs a model of aligned faces, in years, that knows ages on both sides of {at_least}.")
    if (bgr := cv2.imread(path)) is None:
        sys.exit(f"OpenCV cannot read {path}.")
    face = resize(align(bgr, find_landmarks(bgr, yunet), alignment["template"], alignment["side"]), round(res * 8 / 7))
    edge = (len(face) - res) // 2
    images = face[None, edge : edge + res, edge : edge + res, ::-1]  # The centre, as RGB.
    age, low, high, chances = session.run(["age", "low", "high", "p_at_least"], {"images": images})
    answer = {"age": age, "low": low, "high": high, f"p_at_least_{at_least}": chances[:, at_least - ages[0]]}
    return {name: round(value.item(), 3) for name, value in answer.items()} | {"calibrated": about["calibrated"]}


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    model, yunet, path, at_least = [*sys.argv[1:], "18"][:4]
    print(json.dumps(predict(onnxruntime.InferenceSession(model), yunet, path, int(at_least))))
