"""Hides the other faces in a face's crop, because a model mixes their ages into its estimate.

They are detected in a wide view around the face. So the result does not depend on how the face itself was found.
"""

import numpy as np
from jaxtyping import Float

from faceage_jax.faces.align import SIDE, TEMPLATE, Alignment, Landmarks, similarity
from faceage_jax.faces.box import Box
from faceage_jax.faces.decode import Rgb
from faceage_jax.faces.yunet import YuNet

# Stored models depend on these values, and examples/predict_onnx.py repeats them.
_WIDE = Alignment(template=tuple(((x + SIDE) / 3, (y + SIDE) / 3) for x, y in TEMPLATE))
_USUAL_BOX = Box(101, 97, 155, 167)  # Of the face itself, in the wide view.
_HEAD, _SOFT_EDGE = 1.7, 0.05  # The radius of a head with its hair, and the width of its edge, in radii of the face.


def hidden(yunet: YuNet, photo: Rgb, landmarks: Landmarks, face: Rgb, alignment: Alignment) -> Rgb:
    """Returns `face`, which `alignment` has cut from `photo` at `landmarks`, with all other heads in black."""
    boxes = [found.box for found in yunet.in_picture(_WIDE.cut(photo, landmarks))]
    own = next((box for box in boxes if box.iou(_USUAL_BOX) > 0.5), _USUAL_BOX)
    # A second detection of the face, or a false one in it or around it, is no neighbour.
    if not (others := [box for box in boxes if min(_radii(own, box.centre), _radii(box, own.centre)) > 1]):
        return face
    warp = similarity(np.array(alignment.template), np.array(_WIDE.template))
    pixels = np.indices(face.shape[:2]).T @ warp[:, :2].T + warp[:, 2]
    nearest = np.min([_radii(box, pixels) for box in others], axis=0)
    depth = np.minimum(_HEAD - nearest, _radii(own, pixels) - 1)  # The face itself is never changed.
    return (face * (1 - depth / _SOFT_EDGE).clip(0, 1)[..., None]).round().astype(np.uint8)


def _radii(box: Box, points: Float[np.ndarray, "*points 2"]) -> Float[np.ndarray, "*points"]:
    """Returns the distance of each point from the centre of a box. It is 1 on the ellipse that fills the box."""
    return 2 * np.linalg.norm((points - box.centre) / (box.width, box.height), axis=-1)
