"""What a model's files hold: settings and tensors, in every format that is read."""
