import os

import numpy as np

from engine.images.buffer import ImageBuffer, new_shared_file
from tests.engine.vision_scenarios import MOONDREAM, image_input


def test_another_mapping_sees_the_crops_and_cells_are_reused_only_when_nobody_holds_them():
    spec, first, second = MOONDREAM.vision, image_input(MOONDREAM, 1), image_input(MOONDREAM, 0)
    descriptor = new_shared_file(6 * spec.patches * spec.patch_bytes)
    replica, engine = ImageBuffer(descriptor, spec), ImageBuffer(descriptor, spec)
    os.close(descriptor)

    stored = replica.store([first])
    replica.hold(stored)
    replica.release(stored)
    assert replica.store([second]) is None
    assert np.array_equal(engine.load(stored)[0].crops, first.crops)
    replica.release(stored)
    assert replica.held == 0
    assert np.array_equal(engine.load(replica.store([second]))[0].crops, second.crops)
