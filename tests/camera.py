"""A simulated camera that moves over a still image, so that every polyp's position is known."""

from typing import NamedTuple

import cv2
import numpy as np

from enformer_mm.postprocessing.boxes import Box


class SimulatedFinding(NamedTuple):
    box: Box | None
    label: str = "polyp"
    confidence: float = 0.9


def simulate_camera(image, mask, poses, size=(320, 256), exposures=4):
    """Yield a frame of `image` and the boxes of the visible `mask` values for each of `poses`.

    A pose is (x, y, degrees, zoom), with x and y in frame widths. The exposure spans half the frame
    interval, so fast motion causes motion blur.
    """
    height, width = image.shape[:2]

    def warp_to_pose(pixels, pose, flags, border):
        x, y, degrees, zoom = pose
        matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, zoom * size[0] / width)
        matrix[:, 2] += np.array(size) / 2 - (width / 2, height / 2) - np.array([x, y]) * size[0]
        return cv2.warpAffine(pixels, matrix, size, flags=flags, borderMode=border)

    poses = np.array(poses, float)
    for previous, pose in zip([poses[0], *poses[:-1]], poses, strict=True):
        steps = np.linspace(pose, (previous + pose) / 2, exposures)
        views = [
            warp_to_pose(image, step, cv2.INTER_LINEAR, cv2.BORDER_REPLICATE) for step in steps
        ]
        labels = warp_to_pose(mask, pose, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT)
        boxes = {}
        for value in range(1, mask.max() + 1):
            left, top, box_width, box_height = cv2.boundingRect((labels == value).view(np.uint8))
            if min(box_width, box_height) >= 6:
                boxes[value] = Box(left, top, left + box_width, top + box_height)
        yield np.mean(views, axis=0).astype(np.uint8), boxes


def sample_camera_poses(rng, count, speed=0.03):
    """Return `count` (x, y, degrees, zoom) poses of a random walk with occasional velocity spikes.

    `speed` is in frame widths per frame.
    """
    pose, velocity, poses = np.zeros(4), np.zeros(4), []
    for _ in range(count):
        jerk = 4 if rng.random() < 0.06 else 1
        velocity = 0.7 * velocity + jerk * speed * rng.normal(size=4) * (0.5, 0.5, 25, 0.25)
        velocity -= 0.05 * pose
        pose = pose + velocity
        poses.append([*pose[:3], 1.3 * np.exp(pose[3])])
    return poses
