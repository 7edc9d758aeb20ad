"""Specs with some of their sizes changed."""

from dataclasses import fields, replace


def varied(spec, layers=None, **changes):
    """Each change goes to the spec, or to the attention or the MLP of every layer, whichever has such a field."""

    def changed(part):
        return replace(part, **{each.name: changes.pop(each.name) for each in fields(part) if each.name in changes})

    layer = spec.layers[0]
    attention, rope = changed(layer.attention), layer.attention.rope
    rope = replace(rope, dim=rope.dim * attention.head_dim // layer.attention.head_dim)
    layer = replace(layer, attention=replace(attention, rope=rope), mlp=changed(layer.mlp))
    return replace(spec, layers=(layer,) * (layers or len(spec.layers)), **changes)
