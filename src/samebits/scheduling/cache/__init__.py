"""Which sequence holds which cache blocks, and what each block contains."""
