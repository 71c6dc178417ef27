"""/v1/embeddings, /pooling, /classify, /score and /rerank."""

import base64
from abc import abstractmethod
from typing import Annotated, Any, Literal

from annotated_types import Ge
from pydantic import AliasChoices, Field

from ...backends.specs import Array
from ...intake.checked import CheckedPooling
from ...params import PoolingParams, PoolingTask
from ...util import checks
from ...util.fields import Count, PositiveInt
from ...worker.messages import Delta, join
from ..limits import MAX_INPUTS, MAX_POOLED_VALUES
from .bodies import Body, Prompts, Strings, each_prompt, must_be
from .chat import Conversation, Messages
from .common import Api
from .encoding import Json
from .served import Served

Texts = Annotated[str | Strings, must_be("a string or a list of strings")]


FOREIGN_IDS = (
    "the token ids lack the special tokens that this model's tokenizer adds, so they are probably "
    "another tokenizer's. Send text: in LangChain, set check_embedding_ctx_length=False. If they "
    "are this model's ids, set add_special_tokens to false"
)


def _named(*names: str, **others: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **others)


class PoolingBody(Body):
    model: str | None = None
    system_fingerprint: str | None = None
    use_activation: bool | None = _named("use_activation", "normalize", "activation", default=None)
    truncate_prompt_tokens: Annotated[int, Ge(-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    priority: int | None = None
    cache_salt: str | None = None
    user: str | None = None
    instruction: Any = None
    mm_processor_kwargs: Any = None

    def params(self, **others: Any) -> PoolingParams:
        for name in ("instruction", "mm_processor_kwargs"):  # each would change the result
            if getattr(self, name):
                raise ValueError(f"{name} is not supported")
        return PoolingParams(
            use_activation=self.use_activation,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            **others,
        )


class InputsRequest(PoolingBody, Conversation):
    input: Prompts | None = None
    messages: Messages | None = None
    add_generation_prompt: bool | None = False
    add_special_tokens: bool | None = None
    dimensions: PositiveInt | None = None
    encoding_format: Literal["float", "base64"] | None = None
    task: PoolingTask | None = None


class PairsBody(PoolingBody):
    max_tokens_per_query: Count | None = None  # 0 is no limit
    max_tokens_per_doc: Count | None = None


class ScoreRequest(PairsBody):
    queries: Texts = _named("queries", "text_1", "data_1")
    documents: Texts = _named("documents", "text_2", "data_2", "items")


class Document(Body):
    text: str


class RerankRequest(PairsBody):
    query: str
    documents: Annotated[
        Annotated[list[str | Document], Field(fail_fast=True)],
        must_be("a list of strings, or of objects with a text"),
    ]
    top_n: Count | None = None
    return_documents: bool | None = None


class PoolingApi(Api):
    requests: list[CheckedPooling]

    def whole(self, deltas: list[Delta]) -> Json:
        results: list[Any] = [delta.pooled for delta in join(deltas)]
        tokens = sum(len(request.tokens) for request in self.requests)
        usage = {
            "prompt_tokens": tokens,
            "total_tokens": tokens,
            "prompt_tokens_details": {"cached_tokens": sum(x.cached_tokens for x in deltas)},
        }
        return self.heading("list") | self.describe(results) | {"usage": usage}

    @abstractmethod
    def describe(self, results: list[Array]) -> Json: ...


class Pooling(PoolingApi):
    body_type, id_prefix = InputsRequest, "pool-"
    task: PoolingTask | None = None

    def __init__(self, served: Served, body: InputsRequest) -> None:
        super().__init__(served, body)
        if (body.input is None) == (body.messages is None):
            raise ValueError("give either input or messages")
        pooling, add_special_tokens = self.intake.pooling, body.add_special_tokens
        given = body.params(dimensions=body.dimensions, task=body.task)
        params = pooling.check_params(given, self.task)
        if add_special_tokens is None:  # a template writes its own
            add_special_tokens = body.messages is None
        if body.messages is None:
            prompts = each_prompt(body.input, body.cache_salt, "inputs", MAX_INPUTS)
        else:
            turn = served.with_template(body.turn_of(body.messages), body)
            prompts = [self.intake.prompts.render(turn, body.cache_salt)[0]]
        self.prompts, self.requests, values = prompts, [], 0
        for index, prompt in enumerate(prompts):
            try:
                request = pooling.check(prompt, params, body.priority or 0, add_special_tokens)
            except ValueError as error:
                raise ValueError(f"{error} (input {index})" if prompts[1:] else error) from None
            self.requests.append(request)
            values += request.width * (len(request.tokens) if request.rows == "all" else 1)
            checks.integer("the number of values in the response", values, 1, MAX_POOLED_VALUES)

    def describe(self, results: list[Array]) -> Json:
        return {"data": [{"index": index} | self.entry(x) for index, x in enumerate(results)]}

    def entry(self, data: Array) -> Json:
        return {"object": "pooling", "data": self._encoded(data)}

    def _encoded(self, data: Array) -> Any:
        if self.body.encoding_format == "base64":
            return base64.b64encode(data.astype("<f4").tobytes()).decode()
        return data.tolist()


class Embeddings(Pooling):
    id_prefix, task = "embd-", "embed"

    def __init__(self, served: Served, body: InputsRequest) -> None:
        super().__init__(served, body)
        if body.add_special_tokens is not False:
            for prompt in self.prompts:
                if prompt.tokens and not self.intake.pooling.has_special_tokens(prompt.tokens):
                    raise ValueError(FOREIGN_IDS)

    def entry(self, data: Array) -> Json:
        return {"object": "embedding", "embedding": self._encoded(data)}


class Classify(Pooling):
    id_prefix, task = "classify-", "classify"

    def entry(self, data: Array) -> Json:
        label = self.intake.pooling.info.labels[data.argmax()]
        return {"label": label, "probs": data.tolist(), "num_classes": len(data)}


class ScoreApi(PoolingApi):
    body_type: Any = ScoreRequest
    id_prefix = "score-"

    def __init__(self, served: Served, body: ScoreRequest | RerankRequest) -> None:
        super().__init__(served, body)
        queries, documents = self.texts()
        if isinstance(documents, list):
            checks.integer("the number of documents", len(documents), 1, MAX_INPUTS)
        self._scoring = self.intake.pooling.check_scoring(
            queries,
            documents,
            body.params(),
            body.priority or 0,
            body.cache_salt,
            (body.max_tokens_per_query, body.max_tokens_per_doc),
        )
        self.requests = self._scoring.requests

    def texts(self) -> tuple[Any, Any]:
        return self.body.queries, self.body.documents

    def describe(self, results: list[Array]) -> Json:
        scores = enumerate(self._scoring.scores(results))
        return {"data": [{"index": i, "object": "score", "score": x.item()} for i, x in scores]}


class Rerank(ScoreApi):
    body_type, id_prefix = RerankRequest, "rerank-"

    def texts(self) -> tuple[Any, Any]:
        return self.body.query, [x if isinstance(x, str) else x.text for x in self.body.documents]

    def describe(self, results: list[Array]) -> Json:
        """The results, best first. Equal scores keep the order of their documents."""
        scores, (_, documents) = [x.item() for x in self._scoring.scores(results)], self.texts()
        ranking = sorted(range(len(scores)), key=lambda index: -scores[index])
        entries = []
        for index in ranking[: self.body.top_n or None]:
            entries.append({"index": index, "relevance_score": scores[index]})
            if self.body.return_documents is not False:
                entries[-1]["document"] = {"text": documents[index]}
        return {"results": entries}
