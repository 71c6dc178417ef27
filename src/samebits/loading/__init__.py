"""Loading: turns a checkpoint and the options into the parts of an engine, once."""
