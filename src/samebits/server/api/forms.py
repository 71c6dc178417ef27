"""The many ways in which clients ask for a structured output."""

import json
from typing import Any, Literal

from pydantic import Field

from ...params import StructuredOutputsParams
from ..limits import MAX_SCHEMA_BYTES, MAX_SCHEMA_NESTING, check_shape
from .bodies import Body, Strings

Schema = dict[str, Any] | str


class StructuredOutputs(Body):
    schema_: Schema | None = Field(None, alias="json")
    regex: str | None = None
    choice: Strings | None = None
    json_object: bool | None = None
    grammar: str | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    def form(self) -> dict[str, Any]:
        """The constraint that this format asks for. Without any schema, it is any JSON object."""
        wrapper = self.json_schema or {}
        if self.type == "json_schema" and self.json_schema is None and self.schema_ is None:
            raise ValueError("a response_format of type json_schema needs json_schema")
        bare = {k: x for k, x in wrapper.items() if k not in ("name", "description", "strict")}
        schema = wrapper.get("schema", bare or self.schema_)
        return {"json_object": True} if schema is None else {"json": schema}


class Structured(Body):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # Older names of vLLM's, and llama.cpp's.
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None
    grammar: str | None = None

    def own_form(self) -> tuple[str, dict[str, Any]] | None:
        """The name and the constraint of this API's own structured-output field, if it is set."""
        return None

    def structure(self) -> StructuredOutputsParams | None:
        given = {
            name: {kind: value}
            for name in ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
            for kind, value in [(name.removeprefix("guided_"), getattr(self, name))]
            if value is not None
        }
        if self.json_schema is not None:
            given["json_schema"] = {"json": self.json_schema}
        if self.grammar:
            given["grammar"] = {"grammar": self.grammar}
        if self.response_format and self.response_format.type != "text":
            given["response_format"] = self.response_format.form()
        if native := self.structured_outputs:
            fields = set(StructuredOutputs.model_fields)
            given["structured_outputs"] = native.model_dump(by_alias=True, include=fields)
        if named := self.own_form():
            given[named[0]] = named[1]
        if len(given) > 1:
            raise ValueError(f"give {' or '.join(list(given)[:2])}, not both")
        if not given:
            return None
        [form] = given.values()
        check_schema_size("the output constraint", form)
        if isinstance(text := form.get("json"), str):
            check_shape(text.encode(errors="replace"), "the schema", MAX_SCHEMA_NESTING)
        return StructuredOutputsParams(**form)


def check_schema_size(name: str, schema: Any) -> None:
    if len(json.dumps(schema, ensure_ascii=False).encode(errors="replace")) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the size of {name} is over the limit of {MAX_SCHEMA_BYTES} bytes")
