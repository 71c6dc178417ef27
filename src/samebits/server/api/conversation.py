"""What the three chat APIs share: each body gives a turn, and each choice is a reply."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from ...chat.reply import Reply
from ...outputs import Logprobs, finite
from .common import Generating
from .encoding import Json
from .forms import check_schema_size
from .served import Served


class Conversing(Generating):
    def __init__(self, served: Served, body: Any) -> None:
        super().__init__(served, body)
        turn = served.with_template(body.turn(), body)
        check_schema_size("tools", turn.tools)
        limits = (*body.token_limits(), self.intake.info.defaults.get("max_tokens"))
        max_tokens = next((limit for limit in limits if limit is not None), None)
        checked = self.sampling(max_tokens, logprobs=body.logprob_count())
        chat = self.intake.check_chat(turn, checked, body.priority or 0, body.cache_salt)
        if chat.request.tiles and (body.model_extra or {}).get("mm_processor_kwargs"):
            raise ValueError("mm_processor_kwargs is a server flag, and cannot be set in a request")
        self.add(chat.request)
        self._chat = chat

    @cached_property
    def replies(self) -> list[Reply]:
        """A reply for each choice.

        They are built from `requests`, whose noise key an audit may have replaced.
        """
        chat = replace(self._chat, request=self.requests[0])
        return [chat.reply(choice) for choice in range(chat.request.choices)]

    def position(self, token: int, entries: Logprobs) -> Json:
        def shown(token: int) -> Json:
            entry = entries[token]
            data = list(self.intake.tokenizer.token_bytes(token))
            return {"token": self.spell(token), "logprob": finite(entry.logprob), "bytes": data}

        return shown(token) | {"top_logprobs": list(map(shown, self.alternatives(entries)))}
