"""The grammar work of one engine: compiling constraints, and fetching masks between steps."""

from collections.abc import Collection

from ..scheduling.sequence import Sequence
from ..text.tokenizer import Tokenizer
from .compiler import GrammarCompiler
from .cursor import GrammarCursor
from .prefetch import MaskPrefetcher


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab: int, eos_ids: Collection[int]) -> None:
        self.compiler = GrammarCompiler(tokenizer, vocab, eos_ids)
        self._masks = MaskPrefetcher()

    def prefetch(self, cursor: GrammarCursor | None) -> None:
        """Start fetching a sequence's next mask, if it has a grammar and lacks that mask."""
        if cursor and cursor.behind:
            self._masks.add(cursor)

    def late_sequences(self, running: int) -> set[Sequence]:
        """Wait briefly for masks, and return the sequences that must sit this step out."""
        return self._masks.wait(running)

    def close(self) -> None:
        self._masks.close()
        self.compiler.close()
