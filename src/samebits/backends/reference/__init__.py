"""Plain PyTorch: slow, differentiable, and the measure of the other back ends."""
