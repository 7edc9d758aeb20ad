"""Moondream's five skills, on any vision model. Nothing here imports torch.

A skill is a function from a `SkillContext` and its own arguments to a `SkillPrompt`: one prompt, and a `Reader` of the
reply's tokens. `catalogue.prepare_skill` is the way in.
"""
