"""Draft models for the tiny model."""

from engine.core.drafters import DrafterCheckpoint
from engine.layers.weights import random_weights
from tests.engine.scenarios import SPEC


def itself(drafts=4):
    """Every draft is right, as long as it has read all of the row."""
    return DrafterCheckpoint(drafts, SPEC, random_weights)


def a_likeness(drafts=4):
    """The model with noise in its head, so that about every other draft is right."""

    def weights(name, shape):
        own = random_weights(name, shape)
        return own + 0.4 * random_weights("noise", shape) if name == "lm_head.weight" else own

    return DrafterCheckpoint(drafts, SPEC, weights)
