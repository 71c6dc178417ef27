"""What the commands that check and measure are made of."""
