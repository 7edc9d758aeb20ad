"""The bodies of Moondream's routes: /v1/caption, query, point, detect and segment."""

from typing import Any, ClassVar, Literal

from pydantic import Field, StrictFloat

from deployments.calls import Call, Skill
from deployments.schemas.body import Body, Items, Part, Refusal
from deployments.schemas.generation import TokenLimit, Whole
from engine.request import SamplingParams

_UNSTREAMED = {"stream": Refusal("this route answers in one piece", (False,))}


class SkillSettings(Part):
    """Their ranges are checked by the engine."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: TokenLimit | None = None
    max_objects: Whole | None = None
    seed: Whole | None = None


class SkillBody(Body):
    skill: ClassVar[str]
    refused: ClassVar[dict[str, Refusal]] = {"variant": Refusal("serve the fine-tuned model's own folder", ("",))}

    image_url: str | None = None  # each skill but query needs one, and says so
    detail: str = "auto"
    settings: SkillSettings = Field(default_factory=SkillSettings)
    stream: bool = False
    cache_salt: str = Field("", max_length=1024)

    def to_skill(self) -> dict[str, Any]:
        """For engine.skills.catalogue.prepare_skill. Plain data, so it crosses to a replica as it is."""
        return {"skill": self.skill, **self.model_dump(exclude={"model", "stream", "cache_salt"}, exclude_none=True)}

    def to_call(self) -> Call:
        """Its params only tell the router what to expect: the skill makes its own."""
        params = SamplingParams(max_tokens=self.settings.max_tokens)
        return Call([Skill(self.to_skill())], params, stream=self.stream, cache_salt=self.cache_salt)

    def culprit(self, field: str | None) -> str | None:
        """The field of this body that an error of the engine's is about."""
        if field in SkillSettings.model_fields:
            return f"settings.{field}"
        return field if field in type(self).model_fields else None


class CaptionBody(SkillBody):
    skill: ClassVar[str] = "caption"

    length: Literal["short", "normal", "long"] = "normal"


class QueryBody(SkillBody):
    skill: ClassVar[str] = "query"

    question: str
    reasoning: bool = False
    spatial_refs: Items[Items[StrictFloat]] = Field(default_factory=list)


class PointBody(SkillBody):
    skill: ClassVar[str] = "point"
    refused: ClassVar[dict[str, Refusal]] = SkillBody.refused | _UNSTREAMED

    object: str
    spatial_refs: Items[Items[StrictFloat]] = Field(default_factory=list)


class DetectBody(SkillBody):
    skill: ClassVar[str] = "detect"
    refused: ClassVar[dict[str, Refusal]] = PointBody.refused | {"spatial_refs": Refusal("use point or segment", ([],))}

    object: str


class SegmentBody(SkillBody):
    skill: ClassVar[str] = "segment"

    object: str
    spatial_refs: Items[Items[StrictFloat]] = Field(default_factory=list)


SKILL_BODIES = {body.skill: body for body in (CaptionBody, QueryBody, PointBody, DetectBody, SegmentBody)}
