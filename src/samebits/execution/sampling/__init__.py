"""What decides each draw: seeds, penalties and grammars."""
