"""The routes that run the model. The server and batch files both read this table."""

from typing import NamedTuple

from .chat import Chat
from .common import Api
from .completions import Completion
from .messages.events import Messages
from .pooling import Classify, Embeddings, Pooling, Rerank, ScoreApi
from .replay import Replay
from .responses.events import Responses
from .tokens import Tokens


class ModelRoute(NamedTuple):
    api: type[Api]
    paths: tuple[str, ...]
    batch_url: str | None  # the route's name in a batch file, if a batch may use it
    operation: str  # the route's name in a trace


MODEL_ROUTES = (
    ModelRoute(Chat, ("/v1/chat/completions",), "/v1/chat/completions", "chat"),
    ModelRoute(Completion, ("/v1/completions",), "/v1/completions", "text_completion"),
    ModelRoute(Responses, ("/v1/responses",), "/v1/responses", "chat"),
    ModelRoute(Messages, ("/v1/messages",), "/v1/messages", "chat"),
    ModelRoute(Tokens, ("/inference/v1/generate",), None, "text_completion"),
    ModelRoute(Replay, ("/v1/replay",), None, "replay"),
    ModelRoute(Embeddings, ("/v1/embeddings",), "/v1/embeddings", "embeddings"),
    ModelRoute(Pooling, ("/pooling",), "/v1/pooling", "pooling"),
    ModelRoute(Classify, ("/classify",), "/v1/classify", "classify"),
    ModelRoute(ScoreApi, ("/score", "/v1/score"), "/v1/score", "score"),
    ModelRoute(Rerank, ("/rerank", "/v1/rerank", "/v2/rerank"), "/v1/rerank", "rerank"),
)
BATCH_APIS = {route.batch_url: route.api for route in MODEL_ROUTES if route.batch_url}
